"""Runs the VMM contract suite again, on real Firecracker under its jailer."""

import os
import re
import shlex
import subprocess
import sys
import warnings

import pytest

from engine.vm.drivers.probe import kvm_problem
from engine.vm.images.parts import build_parts
from tests.support.assets import CACHE, REPOSITORY
from tests.support.emulated_host import HostFroze, run_in_emulated_host
from tests.support.server import Server

PYTEST = [sys.executable, "-m", "pytest", "-v", "--durations=0", "--color=no"]
PYTEST += ["-p", "no:cacheprovider", "--assert=plain", "--tb=short", "--timeout=1200"]
NEIGHBOURS = "tests/contract/test_neighbours.py"
ENGINE_API = "tests/contract/test_engine_api.py"
REPOSITORY_SUITE = "tests/contract/test_repository.py"  # It starts no VM.
LIMIT_S = 3600  # Only against a hang. Machines differ more than twofold in how fast they emulate.


@pytest.mark.timeout(2 * LIMIT_S + 200)
@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(
            [
                "tests/contract",
                *(f"--ignore={each}" for each in (NEIGHBOURS, ENGINE_API, REPOSITORY_SUITE)),
            ],
            id="core",
        ),
        pytest.param([NEIGHBOURS], id="neighbours", marks=pytest.mark.soak),
        pytest.param([ENGINE_API], id="engine-api", marks=pytest.mark.soak),
    ],
)
def test_the_contract_holds_on_firecracker(workspace, ca_directory, selection, request):
    home = workspace / f"lane-{request.node.callspec.id}"
    passed, output = run_lane([*PYTEST, *selection], home, ca_directory)
    print(output)
    assert passed
    assert re.search(r"=+ \d+ passed(, \d+ warnings?)? in ", output)


def run_lane(command, home, ca_directory):
    """Run `command` on Firecracker, and return whether it passed and what it printed."""
    parts = build_parts(CACHE)
    problem = kvm_problem(CACHE, parts["kernel"], parts["initramfs"])
    if problem is None:
        environment = {**os.environ, "TEST_VMM": "firecracker"}
        result = subprocess.run(
            command, cwd=REPOSITORY, env=environment, capture_output=True, text=True
        )
        return result.returncode == 0, result.stdout
    if os.uname().machine != "x86_64":
        pytest.skip(f"{problem}, and only x86-64's virtualization can be emulated")
    try:
        return run_nested(command, home, ca_directory)
    except HostFroze as freeze:
        warnings.warn(f"the emulated host froze, and is started again: {freeze}", stacklevel=1)
        return run_nested(command, home / "again", ca_directory)


def run_nested(command, home, ca_directory):
    # Copying and hashing the template's disk is done out here, at full speed.
    seed = Server(home / "seed", ca_directory, "--store-size-mib", "16384", vmm="qemu")
    try:
        seed.start().stop()
        job = f"""
            set -e
            export PATH=/usr/sbin:/usr/bin:/sbin:/bin TEST_CACHE_DIR={shlex.quote(str(CACHE))}
            export TEST_VMM=firecracker TEST_PATIENCE=5 TEST_WORKSPACE=/lane
            mkdir -p /lane/shared/data/store
            cd {shlex.quote(str(seed.data))}
            cp -r format sandboxes.db store.key /lane/shared/data
            /busybox mount -t xfs /dev/vda /lane/shared/data/store
            cd {shlex.quote(str(REPOSITORY))}
            {shlex.join(command)}
        """
        return run_in_emulated_host(job, seed.data / "store.img", home / "host", LIMIT_S)
    finally:
        seed.remove()
