"""Faults that come from the host's kernel, its service manager, or the server's own bugs."""

import contextlib
import os
import signal
import sqlite3
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException, ServiceBusyException

from engine.host.cgroups import Cgroup
from tests.support.guest import count, sh, start_counter
from tests.support.waiting import eventually


@pytest.fixture
def faulty(server):
    """A server that may log a traceback, and is stopped afterwards."""
    size = server.log.stat().st_size
    yield server
    server.clear()
    server.stop()
    print(server.log.read_bytes()[size:].decode())
    os.truncate(server.log, size)


def test_a_kernel_thread_in_a_cgroup_is_not_taken_for_a_process(tmp_path):
    assert Path("/proc/2/comm").read_text() == "kthreadd\n"
    (tmp_path / "cgroup.procs").write_text(f"2\n{os.getpid()}\n")
    assert Cgroup({"cpu": tmp_path}).pids() == {os.getpid()}


@pytest.fixture
def service():
    """A new cgroup below this process's own in every hierarchy, as a container has."""
    groups = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount, kind, *_ = line.split()
        if kind in ("cgroup", "cgroup2"):
            lists = Path(mount).rglob("cgroup.procs")
            own = next(each for each in lists if str(os.getpid()) in each.read_text().split())
            groups.append(group := own.with_name(f"service-{os.getpid()}"))
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (group / name).exists():
                    (group / name).write_text(own.with_name(name).read_text())
    yield groups
    for group in groups:
        Cgroup({"cpu": group}).destroy()


def test_a_vm_outlives_the_cgroups_of_its_server(server, service):
    server.restart(
        prelude="\n".join(f"open('{each}/cgroup.procs', 'wb', 0).write(b'0')" for each in service)
    )
    sandbox = Sandbox.create()
    pid = start_counter(sandbox)
    for group in service:
        Cgroup({"cpu": group}).destroy()
    assert server.process.wait(60) == -signal.SIGKILL
    server.start()
    assert count(sandbox, pid) == 1


def test_a_dead_vm_is_freed_even_if_that_cannot_be_recorded_yet(server, sandbox):
    def recorded():
        return database.execute("SELECT id FROM sandboxes").fetchall()

    with contextlib.closing(sqlite3.connect(server.data / "sandboxes.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        os.kill(server.vmm_pids().pop(), signal.SIGKILL)
        eventually(lambda: not server.vms() and not server.listed())
        assert "Its loss cannot be recorded yet" in server.log.read_text() and recorded()
        database.rollback()
        eventually(lambda: not recorded())
    assert "was lost" in server.get(f"/sandboxes/{sandbox.sandbox_id}")["message"]


def test_a_background_loop_that_fails_is_logged_and_goes_on(faulty):
    for point, loop in (
        ("watch.looking", "Machines.watch"),
        ("usage.sampling", "UsageSampler.run"),
    ):
        faulty.arm(point, "bug")
        eventually(lambda loop=loop: f"{loop} failed" in faulty.log.read_text())
    sandbox = Sandbox.create()
    eventually(sandbox.get_metrics)
    os.kill(faulty.vmm_pids().pop(), signal.SIGSTOP)
    eventually(lambda: not faulty.listed())


def test_a_bug_in_a_templates_installation_marks_it_as_failed(faulty):
    bug = "import engine.templates.built_ins; engine.templates.built_ins.build_disk = lambda *_: 1 / 0"
    faulty.restart("--templates", "base,code-interpreter-v1", prelude=bug)
    eventually(lambda: "failed" in [each["state"] for each in faulty.get("/built-in-templates")])
    assert "ZeroDivisionError" in faulty.log.read_text()
    with pytest.raises(SandboxException, match="could not be built"):
        Sandbox.create("code-interpreter-v1")


def test_a_start_that_runs_out_of_time_says_so_and_is_logged(faulty):
    faulty.restart("--boot-timeout-s", "0.2", "--restore-timeout-s", "0.000001")
    for kind, options in (("restore", {}), ("boot", {"memory_mb": 256})):
        complaint = f"the guest's {kind} ran out of time"
        with pytest.raises(ServiceBusyException, match=f"{complaint}.*{kind}_timeout_s"):
            Sandbox.create(**options)
        assert f"A create from 'base' failed for team default: \"{complaint}" in (
            faulty.log.read_text()
        )
    assert faulty.request("POST", "/sandboxes", json={"timeout": "soon"}).status_code == 400
    assert "A create was refused for team default" in faulty.log.read_text()


# The first two restores end as Firecracker's do when KVM fails the first run of a vCPU.
FLAKY_KVM = """
from engine.vm.drivers.qemu import Qemu
restore, failures = Qemu.restore, [1, 2]
async def flaky(self, enclosure, *arguments):
    await restore(self, enclosure, *arguments)
    if failures and failures.pop():
        line = "Failure during vcpu run: Out of memory (os error 12)\\n"
        (enclosure.jail / "vmm.log").write_text(line)
        enclosure.kill()
Qemu.restore = flaky
"""


def test_a_vcpu_that_fails_its_first_run_is_tried_again(faulty):
    faulty.restart(prelude=FLAKY_KVM)
    assert sh(Sandbox.create(), "echo runs") == "runs"
    assert faulty.log.read_text().count("KVM failed to run a new vCPU") == 2


def test_admission_leaves_memory_for_the_host_and_for_each_vmm(faulty):
    host = "from engine.host import hardware; hardware.memory_mib = lambda: 2048"
    faulty.restart(prelude=host)
    Sandbox.create(), Sandbox.create()
    assert faulty.request("POST", "/sandboxes", json={"templateID": "base"}).status_code == 429
    with pytest.raises(SandboxException, match="with its VMM's, is over this host's 1472 MiB"):
        Sandbox.create(memory_mb=1400)
