"""When fronts take a node for dead, and what they then do with its sandboxes."""

import asyncio

import pytest

from engine.records import Loss
from engine.store.repository import Put
from tests.support.members import LEASE_S, running
from tests.support.records import sandbox_record


class Watch:
    """Three nodes and a front, in a database whose past can be moved back."""

    def __init__(self, members):
        self.members, self.database = members, members.database

    async def pass_time(self, seconds, heard):
        """Let that long go by without a look. Then hear some nodes, reap, and say who is left."""
        sql = """WITH step AS (SELECT $1 * interval '1 s'),
            a AS (UPDATE nodes SET seen_at = seen_at - (TABLE step)),
            b AS (UPDATE leases SET expires = expires - (TABLE step))
            UPDATE calm SET since = since - (TABLE step), looked_at = looked_at - (TABLE step)"""
        await self.database.value(sql, seconds)
        for name in heard:
            await self.members.silence(name, 0)
        await self.members.upkeep().reap()
        return await self.database.value("SELECT string_agg(node, '' ORDER BY node) FROM leases")

    async def for_leases(self, leases, heard):
        for _ in range(round(leases * 10)):
            left = await self.pass_time(LEASE_S / 10, heard)
        return left


@pytest.fixture
async def watch(members):
    for name in "abc":
        await members.node(name)
    made = Watch(members)
    assert await made.for_leases(1.1, heard="abc") == "abc"
    return made


async def test_a_silent_node_loses_its_lease_when_that_ends_and_no_sooner(watch):
    assert await watch.for_leases(0.9, heard="ab") == "abc"
    assert await watch.for_leases(0.2, heard="ab") == "ab"


async def test_nothing_is_reaped_until_most_nodes_have_been_heard_for_a_whole_lease(watch):
    assert await watch.for_leases(2, heard="a") == "abc"
    assert await watch.for_leases(0.9, heard="ab") == "abc"
    assert await watch.for_leases(0.2, heard="ab") == "ab"


async def test_after_an_outage_every_node_has_a_whole_lease_to_come_back(watch):
    assert await watch.pass_time(5 * LEASE_S, heard="ab") == "abc"
    assert await watch.for_leases(0.9, heard="ab") == "abc"
    assert await watch.for_leases(0.2, heard="ab") == "ab"


async def test_two_fronts_bury_each_lost_sandbox_once_and_no_other(members):
    dead, alive = await members.node("dead"), await members.node("alive")
    lost = [f"s{number:03}" for number in range(120)]  # More than one front takes at once.
    await asyncio.gather(*(dead.repository.commit(Put(running(key))) for key in lost))
    await dead.repository.commit(Put(paused := sandbox_record("paused")))
    await alive.repository.commit(Put(runs := running("runs")))
    await members.silence("dead", LEASE_S)
    heard_at = await members.database.value("SELECT seen_at FROM nodes WHERE id = 'dead'")
    await dead.lease.give_up()

    fronts = members.upkeep(), members.upkeep()
    assert sum(await asyncio.gather(*(each.bury() for each in fronts))) == len(lost)
    assert await fronts[0].bury() == 0

    assert sorted(each.id for each in await members.records.load(Loss)) == lost
    ends = await members.records.events(1000)
    assert sorted(each.sandbox.id for each in ends) == lost
    for end in (each.event for each in ends):
        assert (end.kind, end.cause.reason) == ("killed", "lost")
        assert end.run_ended_at == pytest.approx(heard_at.timestamp(), abs=0.001)
    assert await members.stored(lost[0]) == (None, None)
    assert await members.stored("paused") == (paused, None)
    assert await members.stored("runs") == (runs, "alive")
