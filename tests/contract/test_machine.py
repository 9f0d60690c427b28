"""What a `Machine` does on every VMM, with no engine around it."""

import asyncio
import os
import signal

import pytest

from engine import BareHost, BareVm, EngineConfig, GuestUnavailable, GuestUnresponsive, wire
from tests.support.waiting import PATIENCE, until


@pytest.fixture
def host(server):
    return BareHost(EngineConfig(server.data, server.data))


async def answers(machine, timeout_s):
    try:
        return bool(await machine.guest.call(wire.Hello(), wire.Greeting, timeout_s))
    except GuestUnresponsive:
        return False


async def test_a_machine_runs_freezes_is_captured_and_starts_again_from_that(host):
    async def before_launch():
        with machine.listeners() as sockets:
            seen.append((len(sockets), machine.cpu_seconds()))

    source, seen = await host.template("base"), []
    async with host.machine_for(source) as machine:
        await machine.start(source, source.parts(), cold=False, before_launch=before_launch)
        assert seen == [(2, 0)] and machine.shape == source.manifest.shape
        vm = BareVm(machine, 0)
        await vm.run("echo memory > /dev/shm/note; head -c 2M /dev/urandom > /disk; sync")
        assert machine.cpu_seconds() > 0 and machine.written_bytes() >= 2 * 2**20
        for stop, go in ((machine.freeze, machine.thaw), (machine.park, machine.unpark)):
            await stop()
            assert not await answers(machine, 0.3) and not machine.is_stuck()
            await go()
            assert await answers(machine, 60 * PATIENCE)
        saved, _ = await host.checkpoint(vm, source)
        await machine.rebase(saved)
        assert machine.parent == saved
    async with host.restored(saved) as copy:
        assert await copy.run("echo $(cat /dev/shm/note; stat -c %s /disk)") == "memory 2097152"


async def test_a_machine_reports_a_stuck_vmm_and_its_end_and_leaves_nothing(host, server):
    async with host.restored(await host.template("base")) as vm:
        machine, reasons = vm.machine, []
        machine.on_disconnect = reasons.append
        os.kill(machine._enclosure.pid, signal.SIGSTOP)
        await until(machine.is_stuck)
        calling = asyncio.create_task(machine.guest.call(wire.Hello(), wire.Greeting))
        machine.kill()
        await machine.exited
        with pytest.raises(GuestUnavailable, match="has ended"):
            await calling
    assert len(reasons) == 1 and not list(server.store.glob(f"bare/{machine.id}"))
    with pytest.raises(OSError):
        machine.cpu_seconds()
    with pytest.raises(OSError):
        machine.new_socket()
