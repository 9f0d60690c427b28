import json
import sys

import pytest

from e2b_compat.check.scenarios import SCENARIOS
from e2b_compat.check.trial import Result, expect, run
from tests.support import assets
from tests.support.clients import clean_environment, cli, client_environment


@pytest.mark.parametrize(
    "name", [each for each in SCENARIOS if not each.startswith("interpreter.")]
)
def test_each_scenario_has_its_expected_outcome_and_cleans_up(server, internet, name):
    result = run(SCENARIOS[name])
    assert result.outcome == ("unsupported" if name.startswith("platform.") else "pass"), result
    for path in ("/v2/sandboxes", "/snapshots", "/templates", "/secrets"):
        assert server.request("GET", path).json() == []


def test_a_failed_scenario_says_why_and_cleans_up(server):
    def failing(trial):
        expect("its state", trial.sandbox().get_info().state.value, "paused")

    result = run(failing)
    assert result == Result("fail", "its state: got 'running', not 'paused'", result.seconds)
    assert not server.listed()


def test_check_reports_and_compares(server, tmp_path):
    environment, only = (
        client_environment(server),
        "--only=files.directories,state.fork,interpreter",
    )
    old_sdk = {"PYTHONPATH": str(assets.python_client("e2b==2.0.0"))}
    for name, more in (("new", {}), ("old", old_sdk)):
        result = cli("check", "--json", only, env=environment | more)
        assert result.returncode == 0, result.stdout + result.stderr
        (tmp_path / name).write_text(result.stdout)
    assert json.loads((tmp_path / "old").read_text())["sdk"] == "2.0.0"
    compared = cli("check", "--compare", tmp_path / "new", tmp_path / "old")
    assert compared.returncode == 1 and "1 of 5 scenarios differ" in compared.stdout
    assert "state.fork  pass  unsupported  this SDK has no fork" in compared.stdout
    assert cli("check", "--compare", tmp_path / "new", tmp_path / "new").returncode == 0
    assert "is not the output of" in cli("check", "--compare", __file__, __file__).stderr

    denied = cli("check", "--only=files.watch", env=environment | {"E2B_API_KEY": "e2b_00"})
    assert denied.returncode == 1 and "0 pass, 1 fail" in denied.stdout


def test_check_needs_a_domain():
    result = cli("check", env=clean_environment() | {"E2B_API_KEY": "e2b_00"})
    assert result.returncode == 1 and "E2B_DOMAIN is not set" in result.stderr


def test_run_ends_with_what_the_command_found_missing(server):
    server.request("GET", "/earlier")
    program = """
import contextlib, os, e2b, httpx
for _ in range(2):
    with contextlib.suppress(Exception):
        e2b.Sandbox.create(volume_mounts={"/a": "b"})
with httpx.Client(headers={"X-API-Key": os.environ["E2B_API_KEY"], "User-Agent": "mine/1"}) as client:
    api = "https://api." + os.environ["E2B_DOMAIN"]
    client.get(api + "/unheard-of/" + "a" * 21)
    client.post(api + "/sandboxes", json={"templateID": "base", "gpu": 1, "network": {"new": 1}})
"""
    arguments = ("--data-dir", server.data, "--", sys.executable, "-c", program)
    result = cli("run", *arguments, env=clean_environment())
    lines = [" ".join(line.split()) for line in result.stderr.splitlines()[2:]]
    assert (
        lines[0].startswith("refused feature volumeMounts e2b-python-sdk/2.")
        and lines[0][-1] == "2"
    )
    assert lines[1:] == [
        "unknown route GET /unheard-of/{id} mine/1 1",
        "unknown field gpu in POST /sandboxes mine/1 1",
        "unknown field network.new mine/1 1",
    ]
    assert "GET /earlier" in cli("gaps", "--data-dir", server.data).stdout
