"""A user's first steps on a new host."""

import json
import os
import sys

import pytest

from e2b_compat.check.scenarios import SCENARIOS
from e2b_compat.check.trial import run
from tests.support.assets import REPOSITORY
from tests.support.clients import clean_environment, output_of
from tests.support.service import DATA


def test_the_host_is_a_plain_debian_12(debian_host):
    assert debian_host.run("cat /etc/debian_version").startswith("12.")
    assert debian_host.run("uname -r").startswith("6.1.")
    assert debian_host.run("cat /proc/1/comm") == "systemd"
    kind, options = debian_host.run("findmnt -no FSTYPE,OPTIONS /sys/fs/cgroup").split()
    assert kind == "cgroup2" and "favordynmods" not in options


def test_doctor_finds_nothing_missing(debian_host):
    print(report := debian_host.run("sudo e2b-compat doctor"))
    assert {line.split()[0] for line in report.splitlines()} & {"ok", "failure"} == {"ok"}


def test_the_store_is_an_xfs_image_on_ext4(service):
    assert service.host.run(f"findmnt -no FSTYPE --target {DATA}") == "ext4"
    assert service.host.run(f"findmnt -no FSTYPE {DATA}/store") == "xfs"
    assert service.host.run("losetup -nO BACK-FILE,DIO").split() == [f"{DATA}/store.img", "1"]


def test_the_hello_example_runs(service):
    names = ("E2B_DOMAIN", "E2B_API_KEY", "SSL_CERT_FILE")
    environment = clean_environment() | {name: os.environ[name] for name in names}
    said = output_of([sys.executable, REPOSITORY / "examples/hello.py"], environment)
    assert said.endswith("HELLO FROM A MICROVM\nKilled; still running: False")


@pytest.mark.parametrize(
    "name", [each for each in SCENARIOS if not each.startswith("interpreter.")]
)
def test_each_scenario_has_its_expected_outcome_and_cleans_up(service, name):
    result = run(SCENARIOS[name])
    assert result.outcome == ("unsupported" if name.startswith("platform.") else "pass"), result
    for path in ("/v2/sandboxes", "/snapshots", "/templates", "/secrets"):
        assert service.get(path) == []


@pytest.mark.timeout(2400)
def test_the_red_team_runs_on_firecracker_beside_the_service(service):
    command = "sudo e2b-compat redteam --json --only http2_authority,datagrams_under_names"
    report = json.loads(service.host.run(f"{command} 2> /tmp/said || cat /tmp/said", timeout=2300))
    assert report["passed"] and len(report["classes"]) == 2
    assert report["vmm"].startswith("firecracker") and not report["emulated"]
    assert "redteam" not in service.host.run(f"ls {DATA}")
    assert len({cgroup.split("/")[1] for cgroup in service.vms()}) <= 1  # The service's warm pool.
