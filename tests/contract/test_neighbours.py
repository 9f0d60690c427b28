"""Limits on a sandbox's disk and network, on every VMM."""

import os
import select
import signal

import pytest
from e2b import Sandbox, SandboxException

import e2b_compat
from tests.support.guest import sh
from tests.support.neighbours import (
    assert_throughput_is_limited,
    assert_whole,
    await_log,
    await_stall,
    create,
    describe,
    filled,
    start_writer,
    write_notes,
)
from tests.support.server import VMM
from tests.support.waiting import PATIENCE, eventually

SLOW = ("--disk-mib-per-s", "2", "--network-mib-per-s", "1")


def test_throughput_is_limited_after_a_restore_and_after_an_adoption(server, sandbox):
    adopted = create()
    sandbox.pause()
    server.crash()
    server.start(*SLOW)
    try:
        for each in (sandbox.connect(), adopted):
            assert_throughput_is_limited(each, 2, 1)
        # Both limits are used up, and envd still answers.
        start_writer(adopted)
        flood = "while :; do /.runtime/bin/busybox nc -u 1.1.1.1 9 < /dev/zero; done 2> /dev/null"
        start_writer(adopted, flood)
        with server.envd_stream(adopted, "GET", "/files?path=/dev/zero") as download:
            chunks = download.iter_bytes()
            for _ in range(3):
                assert next(chunks) and sh(adopted, "echo answers") == "answers"
    finally:
        server.clear()
        server.stop()


def test_a_teams_limit_stalls_its_writer_which_then_loses_nothing(server, sandbox):
    operator = {"X-API-Key": server.operator_key}

    def limit(mib):
        body = {"max_disk_mib": mib}
        server.request("PATCH", "/operator/teams/default", json=body, headers=operator)

    def used_mib():
        (team,) = (
            each
            for each in server.request("GET", "/operator/disk", headers=operator).json()["teams"]
            if each["team"] == "default"
        )
        return team["saved_mib"] + team["running_mib"]

    light = create()
    limit(48)
    try:
        script = "for n in {10..49}; do dd if=/dev/shm/piece of=piece$n oflag=direct bs=4M status=none; sleep 0.1; done"
        sh(sandbox, "head -c 4M /dev/urandom > /dev/shm/piece")
        writer = sandbox.commands.run(script, background=True, timeout=0)
        writer.disconnect()
        assert "its limit is 48 MiB" in await_stall(server.get, sandbox)
        assert 48 <= used_mib() < 160
        assert f"{sandbox.sandbox_id}: Sandbox is stalled" in server.log.read_text()
        assert [each.get("stalled") is not None for each in server.get("/v2/sandboxes")] == [
            False,
            True,
        ]
        assert_whole(light, write_notes(light))

        # A pause does not let it start afresh.
        with pytest.raises(SandboxException, match=r"507.*stalled"):
            sandbox.pause(mode="filesystem")
        assert sandbox.pause()
        sandbox.connect(timeout=3600)
        await_stall(server.get, sandbox)
    finally:
        limit(None)
    await_log(server.get, sandbox, "Sandbox continues")
    eventually(lambda: not sandbox.commands.list(), timeout=120, interval=0.3)
    assert_whole(sandbox, {})
    assert sh(sandbox, "for n in {10..49}; do cmp piece$n /dev/shm/piece; done; ls | wc -l") == "40"


def test_a_write_that_fails_unwatched_is_repeated_or_marks_the_sandbox(server, sandbox):
    notes = write_notes(sandbox, 1)
    before = sandbox.create_snapshot()
    append = "dd if=/dev/zero of=log bs=256K count=1 oflag=direct,append conv=notrunc status=none"
    start_writer(sandbox, f"until [ -e /dev/shm/end ]; do {append}; sleep 0.1; done")
    (vmm_log,) = server.store.glob("vms/*/vmm.log")
    fifo = os.open(vmm_log, os.O_RDONLY | os.O_NONBLOCK)
    server.process.send_signal(signal.SIGSTOP)
    try:
        with filled(server.store, 0):
            assert select.select([fifo], [], [], 120 * PATIENCE)[0]
    finally:
        server.process.send_signal(signal.SIGCONT)
        os.close(fifo)

    if VMM == "qemu":
        await_log(server.get, sandbox, "Sandbox continues")
        sandbox.files.write("/dev/shm/end", "")
    else:
        await_log(server.get, sandbox, "marked as damaged")
        for refused in (
            lambda: sandbox.files.write("more", "text"),
            lambda: sandbox.commands.run("true"),
            sandbox.pause,
            sandbox.create_snapshot,
        ):
            with pytest.raises(SandboxException, match="may be damaged"):
                refused()
        # XFS frees the filler in the background, so the server may have found the store still full.
        eventually(lambda: "stalled" not in describe(server.get, sandbox), timeout=60)
        assert [sandbox.files.read(name, "bytes") for name in notes] == [*notes.values()]
        server.restart()
        assert describe(server.get, sandbox)["damaged"]
        e2b_compat.rollback(Sandbox.connect(sandbox.sandbox_id), before)
    assert not describe(server.get, sandbox).keys() & {"stalled", "damaged"}
    assert_whole(sandbox, notes)
