import asyncio
import time

import pytest
from e2b import (
    AsyncSandbox,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxState,
    TimeoutException,
)

import e2b_compat
from tests.support.guest import count, sh, start_counter
from tests.support.waiting import eventually


def await_pause(sandbox):
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state is SandboxState.PAUSED)


def test_files_are_current_after_every_kind_of_pause(server):
    sandbox, expected = Sandbox.create(lifecycle={"on_timeout": "pause"}), {}
    for turn in range(6):
        for name in (f"file{turn}", f"file{turn // 2}"):
            expected[name] = f"{name} in turn {turn}"
            sandbox.files.write(name, expected[name])
        await_pause(sandbox) if turn % 2 else sandbox.pause()
        assert not sandbox.is_running() and not sandbox.pause()
        sandbox.connect()
        assert {name: sandbox.files.read(name) for name in expected} == expected


def test_a_paused_sandbox_outlives_the_server(server, sandbox):
    sh(
        sandbox,
        "echo 4242 > /proc/sys/kernel/pid_max; echo kept > /note; /.runtime/bin/busybox httpd -p 80 -h /",
        user="root",
    )
    sandbox.pause()
    server.restart()
    assert server.listed() == {sandbox.sandbox_id: "paused"}
    assert sh(sandbox.connect(), "cat /proc/sys/kernel/pid_max") == "4242"
    assert server.request("GET", "/note", host=f"80-{sandbox.sandbox_id}").text == "kept\n"


def test_a_program_answers_after_each_of_twelve_pauses(sandbox):
    program = 'while read -r line; do printf "%8192s\\n" "$line"; for n in a b c; do echo $line$n; done; done'
    handle = sandbox.commands.run(program, background=True, stdin=True, timeout=0)
    for turn in range(12):
        sandbox.pause()
        with pytest.raises(TimeoutException):
            handle.wait()
        handle, heard = sandbox.connect().commands.connect(handle.pid, timeout=0), ""
        sandbox.commands.connect(handle.pid, timeout=0)  # Never read.
        sandbox.commands.send_stdin(handle.pid, f"{turn}\n")
        events = iter(handle)
        while not heard.endswith(f"{turn}c\n"):
            heard += next(events)[0]
        assert heard == f"{turn:>8192}\n{turn}a\n{turn}b\n{turn}c\n"


@pytest.mark.parametrize("paused_s", [5, pytest.param(30, marks=pytest.mark.soak)])
def test_the_clock_is_right_at_the_first_command(sandbox, paused_s):
    for _ in range(2):
        before = time.time()
        assert before - 1 < float(sh(sandbox, "echo $EPOCHREALTIME")) < time.time() + 1
        sandbox.pause()
        time.sleep(paused_s)
        sandbox.connect()


def test_traffic_with_the_right_token_resumes(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = Sandbox.create(lifecycle=lifecycle, network={"allow_public_traffic": False})
    sh(sandbox, "echo up > index.html; /.runtime/bin/busybox httpd -p 8000")
    attached = sandbox.commands.run("sleep 999", background=True, timeout=0)
    await_pause(sandbox)
    with pytest.raises(TimeoutException):
        attached.wait()
    assert server.request("GET", "/", host=f"8000-{sandbox.sandbox_id}").status_code == 403
    assert server.request("GET", "/health", host=f"49983-{sandbox.sandbox_id}").status_code == 401
    assert server.listed() == {sandbox.sandbox_id: "paused"}
    token = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    assert (
        server.request("GET", "/", host=f"8000-{sandbox.sandbox_id}", headers=token).text == "up\n"
    )
    assert sandbox.get_info().end_at.timestamp() > time.time() + 250
    sandbox.pause()
    assert sandbox.is_running()
    sandbox.pause(mode="filesystem")
    assert not sandbox.is_running()


def test_a_paused_sandbox_refuses_changes_and_resumes_by_the_old_route(server, sandbox):
    route = f"/sandboxes/{sandbox.sandbox_id}/resume"
    assert server.request("POST", route, json={"timeout": 60}).status_code == 409
    sandbox.pause()
    for refused in (lambda: sandbox.set_timeout(9), sandbox.create_snapshot):
        with pytest.raises(SandboxNotFoundException):
            refused()
    with pytest.raises(SandboxException, match="409"):
        sandbox.fork()
    assert "change shape" in server.request("POST", route, json={"memoryMB": 256}).text
    assert server.request("POST", route, json={"timeout": 60}).status_code == 201
    assert sh(sandbox, "echo back") == "back"


def test_a_paused_sandbox_is_deleted_when_its_retention_ends(server):
    kept, expiring = (
        Sandbox.create(),
        Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 3600}),
    )
    for sandbox in (kept, expiring):
        sandbox.pause()
    assert 3500 < expiring.get_info().paused_expires_at.timestamp() - time.time() <= 3600
    kept.set_paused_retention(3600)
    kept.set_paused_retention(None)
    assert kept.get_info().paused_expires_at is None
    server.restart(prelude="import time; now = time.time; time.time = lambda: now() + 3601")
    eventually(lambda: list(server.listed()) == [kept.sandbox_id])
    assert server.get(f"/sandboxes/{expiring.sandbox_id}/history")["endReason"] == "retention"
    server.stop()


def test_snapshots_are_named_listed_used_and_deleted(server):
    source = Sandbox.create(envs={"A": "source", "B": "source"})
    known = server.checkpoints()
    source.files.write("version", "1")
    source.create_snapshot("Work:v1")
    source.files.write("version", "2")
    named, unnamed = source.create_snapshot("work"), source.create_snapshot()
    assert named.snapshot_id == "default/work:default"
    assert len(source.list_snapshots().next_items()) == 3
    assert len(Sandbox.list_snapshots(name="work").next_items()) == 2
    for name in ("base", "other/name", "a b"):
        with pytest.raises(SandboxException, match="400"):
            source.create_snapshot(name)
    source.kill()
    first, second = Sandbox.create("work:v1", envs={"B": "own"}), Sandbox.create(named.snapshot_id)
    assert (sh(first, "cat version; echo $A $B"), second.files.read("version")) == (
        "1source own",
        "2",
    )
    with pytest.raises(SandboxException, match="based on it"):
        Sandbox.delete_snapshot(named.snapshot_id)
    with pytest.raises(SandboxException, match="built-in"):
        Sandbox.delete_snapshot("base")
    assert first.kill() and second.kill()
    assert [Sandbox.delete_snapshot(each.snapshot_id) for each in (named, unnamed, named)] == [
        True,
        True,
        False,
    ]
    eventually(lambda: server.checkpoints() <= known)


def test_a_shape_boots_once_and_saved_memory_keeps_its_own(server, sandbox):
    for _ in range(2):
        small = Sandbox.create(cpu_count=1, memory_mb=256)
        assert (
            sh(small, "nproc") == "1"
            and 180 < int(sh(small, "free -m | awk '/Mem/ {print $2}'")) <= 256
        )
    assert server.log.read_text().count("with 1 vCPUs and 256 MiB\n") == 1
    assert (small.get_info().cpu_count, small.get_info().memory_mb) == (1, 256)
    small.files.write("note", "kept")
    with pytest.raises(SandboxException, match=r"400.*cannot change shape"):
        Sandbox.create(small.create_snapshot().snapshot_id, memory_mb=512)
    grown = Sandbox.create(small.create_snapshot(mode="filesystem").snapshot_id, cpu_count=2)
    assert sh(grown, "nproc; cat note") == "2\nkept"


async def test_rollback_keeps_the_id_tokens_and_deadline(server, sandbox):
    pid, other = start_counter(sandbox), Sandbox.create()
    snapshot, before = sandbox.create_snapshot(), sandbox.get_info()
    assert [count(sandbox, pid), count(sandbox, pid)] == [1, 2]
    sandbox.files.write("mistake", "")
    await e2b_compat.async_rollback(await AsyncSandbox.connect(sandbox.sandbox_id), snapshot)
    assert count(sandbox, pid) == 1 and not sandbox.files.exists("mistake")
    assert abs((sandbox.get_info().end_at - before.end_at).total_seconds()) < 0.1
    sandbox.pause()
    e2b_compat.rollback(sandbox, snapshot.snapshot_id)
    assert not sandbox.is_running() and count(sandbox.connect(), pid) == 1
    with pytest.raises(SandboxException, match="not a snapshot of"):
        e2b_compat.rollback(other, snapshot)
    with pytest.raises(NotFoundException, match="nope"):
        e2b_compat.rollback(sandbox, "nope")


async def test_races_have_one_serial_outcome(server, async_sandbox):
    async def race(*calls):
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert all(
            isinstance(each, SandboxException) for each in outcomes if isinstance(each, Exception)
        )
        server.assert_consistent()
        return outcomes

    sandbox = async_sandbox
    assert sorted(await race(*(sandbox.pause() for _ in range(5)))) == [False] * 4 + [True]
    connect = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    replies = await race(
        *(asyncio.to_thread(server.request, "POST", connect, json={}) for _ in range(20))
    )
    assert sorted(reply.status_code for reply in replies) == [200] * 19 + [201]

    forks, _ = await race(sandbox.fork(count=2, timeout=600), sandbox.set_timeout(500))
    _, extension = await race(forks[0].set_timeout(0), forks[0].connect(timeout=600))
    if not await forks[0].is_running():
        assert forks[0].sandbox_id not in server.listed()
    assert not isinstance(extension, Exception) or not await forks[0].is_running()
    assert (await race(forks[1].pause(), forks[1].kill()))[1] is True

    snapshot = (await sandbox.create_snapshot()).snapshot_id
    child, deleted = await race(
        AsyncSandbox.create(snapshot), AsyncSandbox.delete_snapshot(snapshot)
    )
    assert isinstance(child, Exception) != isinstance(deleted, Exception)

    server.arm("start.launched", "sleep 2")
    forking = asyncio.create_task(sandbox.fork(timeout=600))
    await asyncio.to_thread(eventually, lambda: server.fired("start.launched"))
    await sandbox.kill()
    (orphan,) = await forking
    assert (
        await orphan.pause()
        and (await (await orphan.connect()).commands.run("echo alive")).stdout == "alive\n"
    )


async def test_requests_during_a_pause_wait_for_its_outcome(server, async_sandbox):
    server.arm("checkpoint.frozen", "sleep 1")
    server.arm("record.writing", "EIO")
    pausing = asyncio.create_task(async_sandbox.pause())
    await asyncio.to_thread(eventually, lambda: server.fired("checkpoint.frozen"))
    assert (await async_sandbox.commands.run("echo served")).stdout == "served\n"
    with pytest.raises(SandboxException, match=r"500.*Input/output error"):
        await pausing
