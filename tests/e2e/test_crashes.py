"""The server is killed, or fails, at each step of each operation, and then restarts."""

import os
import signal
import time

import httpx
import pytest
from e2b import Sandbox, TimeoutException

from tests.support.guest import count, sh, start_counter
from tests.support.waiting import eventually

START = [
    "start.recorded",
    "start.furnished",
    "start.launched",
    "start.introduced",
    "record.writing",
]
SAVE = [f"checkpoint.{step}" for step in ("frozen", "memory", "disk", "sealed", "published")] + [
    "record.writing"
]


def interrupt(server, point, action, method, path, body=None):
    server.arm(point, action)
    if action == "kill":
        with pytest.raises(httpx.TransportError):
            server.request(method, path, json=body or {})
        assert server.process.wait(60) == -signal.SIGKILL
        server.start()
    else:
        assert (
            server.request(method, path, json=body or {}).json()["code"]
            == {"EIO": 500, "ENOSPC": 507}[action]
        )
    assert server.fired(point)
    server.assert_consistent()


class Witness:
    """A sandbox with the same counter in memory and on disk, to detect a mix of two states."""

    def __init__(self, sandbox):
        self.sandbox, self.pid, self.value = sandbox, start_counter(sandbox), 0
        self.path = f"/sandboxes/{sandbox.sandbox_id}"
        self.advance()

    def advance(self):
        if self.value:
            on_disk = sh(
                self.sandbox, "sync; echo 1 > /proc/sys/vm/drop_caches; cat /tmp/count", user="root"
            )
            assert int(on_disk) == self.value
        self.value += 1
        assert count(self.sandbox, self.pid) == self.value


@pytest.mark.parametrize("action", ["kill", "EIO"])
def test_an_interrupted_create_leaves_a_whole_sandbox_or_none(server, sandbox, action):
    bystander = Witness(sandbox)
    for point in START:
        interrupt(server, point, action, "POST", "/v2/sandboxes", {"templateID": "base"})
        assert list(server.listed()) == [sandbox.sandbox_id]
    if action == "kill":
        interrupt(
            server, "start.committed", action, "POST", "/v2/sandboxes", {"templateID": "base"}
        )
        (unannounced,) = server.listed().keys() - {sandbox.sandbox_id}
        assert sh(Sandbox.connect(unannounced), "echo adopted") == "adopted"
    bystander.advance()


def test_a_second_crash_during_recovery_is_harmless(server, sandbox):
    witness = Witness(sandbox)
    server.arm("start.launched", "kill")
    create = {
        "json": {"templateID": "base"},
        "headers": {"X-API-Key": server.api_key, "Idempotency-Key": "cut"},
    }
    with pytest.raises(httpx.TransportError):
        server.request("POST", "/v2/sandboxes", **create)
    for point in ("recovery.adopted", "recovery.removed"):
        server.process.wait()
        server.arm(point, "kill")
        server.launch()
        assert server.process.wait(60) == -signal.SIGKILL
    server.start()
    witness.advance()
    assert len(server.vms()) == 1
    assert (
        server.request("POST", "/v2/sandboxes", **create).json()["error_code"]
        == "idempotency_outcome_unknown"
    )


@pytest.mark.parametrize("action", ["kill", "ENOSPC"])
def test_an_interrupted_pause_leaves_the_sandbox_running_or_paused_and_intact(
    server, sandbox, action
):
    witness = Witness(sandbox)
    for point in SAVE:
        interrupt(server, point, action, "POST", f"{witness.path}/pause")
        assert server.listed() == {sandbox.sandbox_id: "running"}
        witness.advance()
    if action == "kill":
        interrupt(server, "pause.committed", action, "POST", f"{witness.path}/pause")
    else:
        sandbox.pause()
    assert server.listed() == {sandbox.sandbox_id: "paused"}
    sandbox.connect()
    witness.advance()


@pytest.mark.parametrize("action", ["kill", "EIO"])
def test_an_interrupted_snapshot_or_fork_keeps_the_old_snapshot_and_only_whole_forks(
    server, sandbox, action
):
    known, witness = server.checkpoints(), Witness(sandbox)
    sandbox.create_snapshot("kept")
    for point in [*SAVE, "snapshot.naming"]:
        witness.advance()
        interrupt(server, point, action, "POST", f"{witness.path}/snapshots", {"name": "kept"})
    assert count(Sandbox.create("kept"), witness.pid) == 2  # The name still means the old state.
    before = len(server.listed())
    interrupt(server, "checkpoint.memory", action, "POST", f"{witness.path}/fork")
    if action == "kill":
        interrupt(
            server,
            "start.committed",
            action,
            "POST",
            f"{witness.path}/fork",
            {"count": 3, "timeout": 600},
        )
    else:
        server.arm("start.launched", action)
        assert sum(isinstance(each, Exception) for each in sandbox.fork(count=3, timeout=600)) == 1
    children = list(server.listed())[:-before]
    assert children and all(
        count(Sandbox.connect(each), witness.pid) == witness.value + 1 for each in children
    )
    witness.advance()
    server.clear()
    eventually(lambda: server.checkpoints() <= known)


@pytest.mark.parametrize("action", ["kill", "EIO"])
def test_an_interrupted_resume_rollback_or_kill_happens_fully_or_not_at_all(
    server, sandbox, action
):
    witness = Witness(sandbox)
    snapshot = {"snapshotID": sandbox.create_snapshot().snapshot_id}
    for point in ("start.launched", "record.writing"):
        witness.advance()
        interrupt(server, point, action, "POST", f"{witness.path}/rollback", snapshot)
    sandbox.pause()
    for point in START:
        interrupt(server, point, action, "POST", f"/v2{witness.path}/connect")
        assert server.listed() == {sandbox.sandbox_id: "paused"}
    if action == "kill":
        interrupt(server, "start.committed", action, "POST", f"/v2{witness.path}/connect")
    sandbox.connect()
    interrupt(server, "kill.begun", action, "DELETE", witness.path)
    witness.advance()
    interrupt(server, "kill.committed", "kill", "DELETE", witness.path)
    assert not sandbox.kill() and not server.vms()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stuck_vmm_is_noticed(server, sandbox, number):
    (pid,) = server.vmm_pids()
    bystander, stream = (
        Sandbox.create(),
        sandbox.commands.run("sleep 999", background=True, timeout=0),
    )
    os.kill(pid, number)
    with pytest.raises(TimeoutException):
        stream.wait()
    eventually(lambda: list(server.listed()) == [bystander.sandbox_id])
    assert sh(bystander, "echo fine") == "fine"


def test_a_guest_panic_is_noticed(server, sandbox):
    with pytest.raises(TimeoutException):
        sh(sandbox, "echo c > /proc/sysrq-trigger", user="root")
    eventually(lambda: not server.listed())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_saves_sandboxes_and_a_start_runs_them_again(server, sandbox, number):
    witness, end = Witness(sandbox), sandbox.get_info().end_at
    killed, pausing = Sandbox.create(), Sandbox.create(lifecycle={"on_timeout": "pause"})
    stream = sandbox.commands.run(
        "read -r _; echo late; exit 0", background=True, stdin=True, timeout=0
    )
    for each in (killed, pausing):
        each.set_timeout(4)
    overdue = time.time() + 4
    server.stop(number)
    assert not server.cgroups() and not server.store.is_mount()
    time.sleep(max(0, overdue - time.time()))
    server.start()
    witness.advance()
    assert server.listed() == {sandbox.sandbox_id: "running", pausing.sandbox_id: "paused"}
    assert abs((sandbox.get_info().end_at - end).total_seconds()) < 0.5
    sandbox.commands.send_stdin(stream.pid, "\n")
    assert sandbox.commands.connect(stream.pid).wait().stdout == "late\n"


def test_deadlines_ignore_steps_of_the_hosts_clock(server, tmp_path):
    offset = tmp_path / "offset"
    offset.write_text("0")
    server.restart(
        prelude=f"import time; now = time.time; time.time = lambda: now() + int(open({str(offset)!r}).read() or 0)"
    )
    lasting, brief = Sandbox.create(timeout=600), Sandbox.create(timeout=600)
    offset.write_text("86400")
    brief.set_timeout(2)
    offset.write_text("-86400")
    eventually(lambda: list(server.listed()) == [lasting.sandbox_id])
    offset.write_text("0")
    server.restart()
    assert lasting.is_running()


def test_deadlines_that_pass_while_the_server_is_down_each_take_effect_once(server):
    ids = [
        Sandbox.create(lifecycle={"on_timeout": "pause" if n % 2 else "kill"}).sandbox_id
        for n in range(10)
    ]
    server.crash()
    server.start(prelude="import time; now = time.time; time.time = lambda: now() + 1000")
    eventually(lambda: server.listed() == dict.fromkeys(ids[1::2], "paused"), timeout=120)
    for each in ids[1::2]:
        assert (
            server.request("GET", f"/sandboxes/{each}/logs?limit=9").text.count(
                '"message":"Sandbox paused'
            )
            == 1
        )
    server.clear()
    server.stop()
