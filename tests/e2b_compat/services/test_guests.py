"""What the API process keeps of running sandboxes, under orders of events that are hard to force."""

import asyncio
import socket

import pytest

from e2b_compat.services.guests import Guests
from engine import GuestPaused, SandboxDamaged, SandboxStatus, State, Tasks
from engine.sandboxes.events import EventLog
from tests.support.records import sandbox_record
from tests.support.waiting import until


class Engine:
    """Has one sandbox. `meanwhile` runs while the next answer about it is on its way."""

    def __init__(self):
        self.log, self.calls, self.meanwhile = EventLog(kept=3), 0, None
        self.machine_id, self.damaged = "first", False
        self.events = self.log.after

    async def find(self, name):
        record = sandbox_record(name, state=State.RUNNING, machine_id=self.machine_id)
        status = SandboxStatus(record, self.log.last, serving=True, damaged=self.damaged)
        self.calls += 1
        meanwhile, self.meanwhile = self.meanwhile, None
        if meanwhile:
            meanwhile()
        for _ in range(3):
            await asyncio.sleep(0)
        return status

    reach = find

    async def guest_socket(self, *_):
        return socket.socket()

    def replace_vm(self):
        self.log.disconnected("s", self.machine_id, GuestPaused("it was paused"))
        self.machine_id += "+"
        self.log.changed("s")


@pytest.fixture
async def pair():
    engine, tasks = Engine(), Tasks()
    yield engine, Guests(engine, tasks)
    await tasks.stop_loops()


async def test_many_requests_to_a_running_sandbox_make_one_call(pair):
    engine, guests = pair
    found = await asyncio.gather(*(guests.reach("s", reading=False) for _ in range(50)))
    assert await guests.find("s") and len(set(found)) == engine.calls == 1


async def test_connections_end_with_the_engines_reason(pair):
    engine, guests = pair
    guest = await guests.reach("s", reading=False)
    engine.replace_vm()
    await until(lambda: guest.ended)
    assert isinstance(guest.explain(), GuestPaused)
    assert not (await guests.reach("s", reading=False)).ended


async def test_an_answer_that_an_event_has_overtaken_is_not_kept(pair):
    engine, guests = pair
    engine.meanwhile = engine.replace_vm
    await guests.reach("s", reading=False)
    assert (await guests.find("s")).record.machine_id == "first+"


async def test_after_missed_events_only_the_connections_to_an_ended_vm_are_closed(pair):
    def flood():
        for _ in range(9):
            engine.log.changed("other")

    engine, guests = pair
    guest = await guests.reach("s", reading=False)
    flood()
    await until(lambda: engine.calls == 2)
    assert await guests.reach("s", reading=False) is guest and not guest.ended
    engine.replace_vm()
    flood()
    await until(lambda: guest.ended)


async def test_a_damaged_sandbox_ends_its_calls_and_can_then_only_be_read(pair):
    engine, guests = pair
    guest = await guests.reach("s", reading=False)
    engine.damaged = True
    engine.log.disconnected("s", "first", SandboxDamaged("lost"))
    await until(lambda: guest.ended)
    assert isinstance((await guests.reach("s", reading=False)).explain(), SandboxDamaged)
    assert not (await guests.reach("s", reading=True)).ended
