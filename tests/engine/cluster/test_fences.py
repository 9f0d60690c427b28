"""Only the node that holds a sandbox can write it, and only in the order in which it tried."""

import asyncio

import pytest
from msgspec.structs import replace

from engine.errors import Elsewhere, OverQuota, Unavailable
from engine.history.events import describe
from engine.records import Ceiling, JobRecord, JobStatus, SandboxRecord, State
from engine.store.repository import Delete, Put
from tests.support.members import running
from tests.support.records import SHAPE, sandbox_record, template_record
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.quick

JOB = JobRecord(
    id="job",
    owner="a",
    template_id="t",
    tags=[],
    shape=SHAPE,
    ceiling=Ceiling(),
    min_free_disk_mib=0,
    status=JobStatus.READY,
    created_at=0.0,
    updated_at=0.0,
)


def claim(node, key):
    return node.repository.claim(key, even_if_suspended=False)


async def test_of_many_claimants_one_wins(members):
    nodes = {name: await members.node(name) for name in "abcdef"}
    for key in map(str, range(10)):
        await members.records.commit(Put(record := sandbox_record(key)))
        claims = (claim(node, key) for node in nodes.values())
        answers = await asyncio.gather(*claims, return_exceptions=True)
        [winner] = [name for name, node in nodes.items() if key in node.repository.held]
        assert await members.stored(key) == (record, winner)
        assert [each for each in answers if not isinstance(each, Elsewhere)] == [record]


async def test_only_what_is_saved_and_let_go_of_can_be_claimed(members):
    first, second = await members.node("first"), await members.node("second")
    await first.repository.commit(Put(running("s")))
    await first.repository.commit(Put(running("orphan")))
    await first.repository.commit(Put(moving := sandbox_record("s", state=State.SUSPENDED)))
    with pytest.raises(Elsewhere):
        await second.repository.claim("s", even_if_suspended=True)

    await first.lease.give_up()
    with pytest.raises(Elsewhere):
        await second.repository.claim("orphan", even_if_suspended=True)
    with pytest.raises(Elsewhere):
        await claim(second, "s")
    assert await second.repository.claim("s", even_if_suspended=True) == moving
    assert await claim(second, "unknown") is None


async def test_nothing_lands_once_the_lease_is_deleted(members):
    old, heir = await members.node("old"), await members.node("heir")
    runs, taken, free = running("runs"), sandbox_record("taken"), sandbox_record("free")
    await members.records.commit(Put(taken), Put(free))
    await old.repository.commit(Put(runs))
    await old.tables.templates.put(template_record("kept", "a"))
    await claim(old, "taken")
    await old.lease.give_up()
    await claim(heir, "taken")

    event = Put(describe(runs, "updated"))
    for change in (
        *(Put(running("new")), Put(sandbox_record("runs")), Put(running("taken"))),
        *(Delete(SandboxRecord, "runs"), Delete(SandboxRecord, "taken"), Put(JOB)),
    ):
        with pytest.raises(Unavailable, match="has lost its sandboxes"):
            await old.repository.commit(change, event)
    with pytest.raises(Unavailable, match="has lost its sandboxes"):
        await claim(old, "free")
    with pytest.raises(Unavailable, match="has lost its sandboxes"):
        await old.tables.templates.put(template_record("t", "a"))
    with pytest.raises(Unavailable, match="has lost its sandboxes"):
        await old.tables.templates.delete("kept")
    await old.repository.release("taken")

    found = [await members.stored(key) for key in ("runs", "taken", "free", "new")]
    assert found == [(runs, None), (taken, "heir"), (free, None), (None, None)]
    assert await members.records.events(10) == await members.records.load(JobRecord) == []


async def test_a_new_lease_gives_no_right_to_the_old_ones_sandboxes(members):
    node = await members.node("n")
    await node.repository.commit(Put(record := running("s")))
    await node.lease.give_up()
    again = await members.node("n")
    assert await again.repository.unpaused() == []
    with pytest.raises(Unavailable):
        await again.repository.commit(Put(sandbox_record("s")))
    assert await members.stored("s") == (record, None)


async def test_a_write_that_is_under_way_as_the_lease_is_deleted_does_not_land(members):
    node = await members.node("n")
    await node.repository.commit(Put(record := running("s")))
    waiting = "SELECT true FROM pg_locks WHERE NOT granted"
    async with members.database.transaction() as db, asyncio.timeout(30 * PATIENCE):
        await db.execute("DELETE FROM leases")
        write = asyncio.create_task(node.repository.commit(Put(sandbox_record("s"))))
        while not await db.fetchval(waiting):
            assert not write.done()
    with pytest.raises(Unavailable):
        await write
    assert await members.stored("s") == (record, None)


async def test_a_late_write_delete_or_release_does_not_undo_a_newer_write(members):
    node = await members.node("n")
    repository, record = node.repository, running("s")
    await repository.commit(Put(record))
    for change in (Put(sandbox_record("s")), Delete(SandboxRecord, "s")):
        async with node.line.overtaken(repository.commit(change)) as late:
            await repository.commit(Put(record := replace(record, disk_mib=record.disk_mib + 1)))
        assert isinstance(late.exception(), Unavailable)
        assert await members.stored("s") == (record, "n")

    await repository.commit(Put(paused := sandbox_record("s")))
    async with node.line.overtaken(repository.release("s")):
        await claim(node, "s")
    assert await members.stored("s") == (paused, "n")


async def test_a_restarted_node_writes_on_although_its_clock_has_gone_back(members):
    await (await members.node("n")).repository.commit(Put(record := running("s")))
    await members.database.value("UPDATE sandboxes SET serial = serial + 10 ^ 15")
    restarted = await members.node("n")
    assert await restarted.repository.unpaused() == [record]
    await restarted.repository.commit(Put(paused := sandbox_record("s")))
    assert await members.stored("s") == (paused, "n")


@pytest.mark.parametrize("limit", ["max_sandboxes", "max_vcpus"])
async def test_a_teams_limit_holds_while_two_nodes_create_and_resume_at_once(members, limit):
    await members.database.value(
        f"INSERT INTO teams (name, {limit}, created_at) VALUES ('a', 3, 0)"
    )
    nodes = [await members.node(name) for name in ("n1", "n2")]
    starts = {f"s{number}": nodes[number % 2] for number in range(16)}
    for key in list(starts)[::3]:
        await members.records.commit(Put(sandbox_record(key)))
        await claim(starts[key], key)

    commits = (node.repository.commit(Put(running(key))) for key, node in starts.items())
    answers = await asyncio.gather(*commits, return_exceptions=True)
    assert [each for each in answers if not isinstance(each, OverQuota)] == [None] * 3
    [one, _, _] = await members.records.unpaused()

    await nodes[0].repository.commit(Put(running("of another team", "b")))
    await starts[one.id].repository.commit(Put(replace(one, deadline=1.0)))
    await starts[one.id].repository.commit(Put(sandbox_record(one.id)))
    await nodes[0].repository.commit(Put(running("in its place")))
