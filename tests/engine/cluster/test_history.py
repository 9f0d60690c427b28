"""A cluster's history on a real PostgreSQL, with one machine's as the model."""

import asyncio
import contextlib
import itertools
import random
import time

import pytest
from msgspec.structs import replace

from engine.cluster.history import SharedHistory, importing, reading, trimming, writing
from engine.cluster.history import metering as shared_metering
from engine.cluster.history.tables import CHUNK_SIZE, EVENT_SIZE, SANDBOX_SIZE, changing
from engine.cluster.postgres import Postgres
from engine.cluster.repository import PostgresRepository
from engine.cluster.schema import migrate_records
from engine.config import HistoryConfig
from engine.egress.messages import Decision
from engine.errors import AlreadyExists, NotFound, Unavailable
from engine.history import backlog, metering
from engine.history import trimming as local_trimming
from engine.history.entries import EntryKind, LogEntry, ProcessEnd, ProcessStart, Sample
from engine.history.events import EventQuery, describe
from engine.records import Loss, Shape, State
from engine.sandboxes.histories import StoredHistories
from engine.store.repository import Put
from engine.util.tasks import Tasks
from tests.engine.history import test_history as local
from tests.engine.history.test_history import DAY, HOUR, NOON
from tests.support.records import sandbox_record
from tests.support.waiting import PATIENCE

ANY_CHANGE = Put(Loss("any", "a", ""))
METADATA = [{}, {"k": "é\0"}, {"k": "é\0", "l": "1"}, {"x": '"k":"é\0"', "k": "other"}]
LINE = LogEntry(NOON, "info", "x" * 500)


class Rig(local.Rig):
    """One process of a cluster."""

    def __init__(self, database, history):
        self.database, self.history, self.recorder = database, history, history.recorder

    async def repeat(self, step, *arguments):
        await self.recorder.flush()
        await self.history.totals([])
        more = True
        while more:
            async with changing(self.database) as db:
                more = await step(db, *arguments)

    async def count(self, table):
        return await self.database.value(f"SELECT count(*) FROM history_{table}")

    async def seconds(self):
        return (await self.history.totals(["a"]))["a"].use.sandbox_s

    async def size(self):
        """Return the owners' shares, having checked them against the rows."""
        shares, entries, of_sandboxes, chunks, events, summaries = await self.database.row(
            f"""SELECT sum(bytes), sum(entry_bytes), (SELECT sum(bytes) FROM history_sandboxes),
            (SELECT coalesce(sum({CHUNK_SIZE}), 0) FROM history_entries),
            (SELECT coalesce(sum({EVENT_SIZE}), 0) FROM history_events),
            (SELECT sum({SANDBOX_SIZE}) FROM history_summaries) FROM history_shares"""
        )
        assert entries == (of_sandboxes or 0) == chunks
        assert shares == chunks + events + (summaries or 0)
        return shares


@pytest.fixture
async def join(postgres):
    """Return a function that starts another process of one cluster."""
    url, tasks = postgres.new_database(), Tasks()

    async def join(*, loops=False, **config):
        database = await Postgres.open(url)
        stack.push_async_callback(database.close)
        await migrate_records(database)
        repository = PostgresRepository(database)
        history = await SharedHistory.open(database, repository, HistoryConfig(**config), tasks)
        if loops:
            tasks.keep(history.keep_up)
            tasks.keep(history.recorder.run)
        return Rig(database, history)

    async with contextlib.AsyncExitStack() as stack:
        yield join
        await tasks.stop_loops()
        await tasks.drain()


@pytest.fixture
async def rig(join):
    return await join()


async def until(condition):
    async with asyncio.timeout(30 * PATIENCE):
        while not await condition():
            await asyncio.sleep(0.02)


async def play(seed, model, nodes=()):
    """Give the same lives to `model` and to some nodes, and return the sandboxes and the end."""
    chance, now, records, names = random.Random(seed), NOON - 900, {}, []

    async def happen(record, kind):
        made = describe(record, kind)
        ended_at = now if made.event.run_ended_at else None
        made = replace(made, event=replace(made.event, time=now, run_ended_at=ended_at))
        for each in (model, *nodes[:1]):
            await each.recorder.commit(ANY_CHANGE, made)
        records[record.id] = record

    for step in range(120):
        if step % 8 == 0 or not records:
            names.append((chance.choice("aB"), f"s{step}"))
            fields = {"metadata": chance.choice(METADATA), "state": State.RUNNING}
            await happen(sandbox_record(*reversed(names[-1]), **fields), "created")
        record = records[chance.choice(sorted(records))]
        for _ in range(chance.randrange(20)):
            now += chance.choice([0, 0.25, 5, 5, 30])
            entry = chance.choice(
                [
                    *[Sample(now, 1, 0.5, 1, 2, 3, 4, step)] * 4,
                    LogEntry(now, "info", f"é\0'\"{step}"),
                    Decision(now, "dns", False, "why"),
                    ProcessStart(now, step, "user"),
                    ProcessEnd(now, step, 1),
                ]
            )
            for each in (model, *nodes[:1]):
                each.recorder.add(record.id, entry)
        action = chance.choice(["updated", "checkpointed", "toggle", "toggle", "move", "count"] * 3)
        if step % 11 == 10:
            await happen(record, "killed")
            del records[record.id]
        elif action == "toggle":
            kind = "paused" if record.state is State.RUNNING else "resumed"
            state = State.PAUSED if kind == "paused" else State.RUNNING
            await happen(replace(record, state=state), kind)
        elif action == "move" and nodes:
            await nodes[0].recorder.flush()
            nodes = nodes[::-1]
        elif action == "count":
            await model.repeat(metering.count_until, now)
            for node in nodes[:1]:
                await node.repeat(shared_metering.count_until, now)
        elif action != "move":
            await happen(replace(record, shape=Shape(chance.choice([1, 2]), 128)), action)
    for record in list(records.values()):
        if record.state is State.RUNNING:
            await happen(replace(record, state=State.PAUSED), "paused")
    for each in (model, *nodes):
        await each.recorder.flush()
    return names, now


async def answers(history, names):
    found = {"totals": await history.totals(["a", "B", "nobody"])}
    for period in ("hour", "day", "month", "all"):
        found[period] = await history.usage(0, 2**33, period)
    found["one hour"] = await history.usage(NOON, NOON + HOUR, "all")
    for owner, (_, name) in itertools.product("aB", [*names, ("a", "no\0ne")]):
        found[owner, name] = [
            await history.of(owner, name),
            await history.events(owner, EventQuery(name, ("paused", "killed")), 100),
            [await history.entries(owner, name, kind) for kind in EntryKind],
        ]
    for owner in "aB":
        queries = [EventQuery(), EventQuery(None, ("updated",), True, 2, NOON * 10**6)]
        found[owner] = [
            [await history.events(owner, query, 50) for query in queries],
            [await history.activity(owner, NOON - 1200, 100, step_s) for step_s in (5, 30, 300)],
            [
                await history.ended(owner, metadata, after, limit)
                for metadata in METADATA
                for after, limit in ((None, 2), (None, 99), ((NOON + HOUR, "s\0"), 3))
            ],
        ]
    return found


@pytest.mark.parametrize("seed", range(3))
async def test_every_answer_is_the_one_that_a_single_machine_gives(
    join, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(reading, "_SEARCHED", 2)
    front, nodes = await join(), [await join(), await join()]
    async with local.opened(tmp_path) as model:
        names, end = await play(seed, model, nodes)
        assert await answers(front.history, names) == await answers(model.history, names)
        for age_s in (2 * HOUR, 2 * DAY, 8 * DAY):
            await model.repeat(local_trimming.expire, end + age_s, 7 * DAY)
            await front.repeat(trimming.expire, end + age_s, 7 * DAY)
            some = names[seed::3]
            assert await answers(front.history, some) == await answers(model.history, some)
            await front.size()


async def test_an_import_that_is_cut_short_anywhere_can_be_repeated(rig, tmp_path, monkeypatch):
    async with local.opened(tmp_path) as model:
        names, _ = await play(7, model)
        expected = await answers(model.history, names)
        [newest] = await model.history.events("a", EventQuery(), 1)
        last = replace(describe(sandbox_record("late", "c"), "updated"), id="twice")
        await model.recorder.commit(ANY_CHANGE, last)
        await model.recorder.flush()

    def cut_short(*arguments):
        if next(steps) == allowed:
            raise Unavailable("cut short")
        return changing(*arguments)

    monkeypatch.setattr(importing, "_ROWS", 300)
    monkeypatch.setattr(importing, "changing", cut_short)
    for allowed in itertools.count():  # noqa: B007
        steps = itertools.count()
        with contextlib.suppress(Unavailable):
            await rig.history.import_from(tmp_path / "history.db")
            break
    assert allowed > 8 and await answers(rig.history, names) == expected and await rig.size()

    await rig.recorder.commit(ANY_CHANGE, last)  # The machine's outbox may still have held it.
    await rig.happen("new", "created", NOON)
    await rig.history.import_from(tmp_path / "history.db")
    assert await rig.kinds(after_number=newest.number) == ["created"]
    assert await rig.kinds("c") == ["updated"]


async def test_a_cluster_with_events_of_its_own_refuses_an_import(rig, tmp_path):
    await rig.happen("s", "created", NOON)
    assert await rig.kinds() == ["created"]
    await rig.history.import_from(tmp_path / "history.db")  # There is none yet.
    async with local.opened(tmp_path) as model:
        await model.happen("other", "created", NOON)
        await model.recorder.flush()
    with pytest.raises(AlreadyExists):
        await rig.history.import_from(tmp_path / "history.db")
    assert await rig.count("sandboxes") == 1


async def test_followers_on_two_fronts_get_each_event_once_and_in_order(join, monkeypatch):
    monkeypatch.setattr("engine.cluster.history.service._BATCH_S", 0.01)
    fronts, now = [await join(loops=True), await join(loops=True)], time.time()

    async def follow(front):
        seen = []
        while len(seen) < 101:
            seen += await front.history.next_events("a", seen[-1].number if seen else 0)
        return seen

    async def live(name, node):
        for skew_s, kind in enumerate(("created", "updated", "paused", "resumed", "killed")):
            await node.happen(name, kind, now - skew_s)

    following = asyncio.gather(*map(follow, fronts))
    async with fronts[0].database.transaction() as db:  # First in the outbox, and last to commit.
        late = Put(describe(sandbox_record("late"), "updated"))
        await PostgresRepository(fronts[0].database).apply(db, late)
        await asyncio.gather(*(live(str(number), fronts[number % 2]) for number in range(20)))
        await fronts[1].kinds()
    first, second = await asyncio.wait_for(following, 30 * PATIENCE)
    assert first == second and len({each.id for each in first}) == 101
    assert first[-1].sandbox.id == "late"
    own = [each.event.kind for each in first if each.sandbox.id == "7"]
    assert own == ["created", "updated", "paused", "resumed", "killed"]
    assert await fronts[0].count("runs") == 0 and await fronts[0].size()


async def test_a_read_moves_a_backlog_of_many_transactions(rig, monkeypatch):
    monkeypatch.setattr(writing, "_TAKE", writing._TAKE.replace("LIMIT 2000", "LIMIT 3"))
    for number in range(10):
        await rig.happen("s", "updated", NOON + number)
    for number in range(12_000):
        rig.recorder.add("s", Decision(NOON, "dns", False, str(number)))
        if number % 40 == 7:
            await rig.recorder.flush()
    kept, dropped = await rig.entries("s", EntryKind.DECISION)
    assert [int(each.reason) for each in kept] == [*range(1000), *range(3000, 12_000)] and dropped
    assert await rig.count("entries") <= 252 and len(await rig.kinds()) == 10 and await rig.size()
    assert await rig.entries("s", EntryKind.LOG) == ([], False)


async def test_time_counted_after_a_node_was_last_heard_is_taken_off_later_use(rig):
    await rig.happen("s", "created", NOON)
    await rig.repeat(shared_metering.count_until, NOON + 150)
    lost = describe(sandbox_record("s", state=State.RUNNING), "killed")
    lost = replace(lost, event=replace(lost.event, time=NOON + 151, run_ended_at=NOON + 30))
    await rig.recorder.commit(ANY_CHANGE, lost)
    await rig.happen("next", "created", NOON + 200)
    seen = []
    for moment in (200, 300, 400):
        await rig.repeat(shared_metering.count_until, NOON + moment)
        seen.append(await rig.seconds())
    assert seen == [150, 150, 30 + 200]
    await rig.happen("next", "killed", NOON + DAY, seen=False)
    assert (await rig.history.of("a", "next")).latest.run_ended_at == NOON + 400
    assert await rig.history.usage(0, 2**33, "all") == [("all", "a", (230, 230, 230 * 128))]


async def test_a_clock_that_is_ahead_counts_no_time_before_it_has_passed(rig):
    await rig.happen("s", "created", time.time())
    await rig.happen("ahead", "created", time.time() + DAY)
    assert await rig.seconds() < HOUR


async def test_a_sandbox_that_is_older_than_the_history_is_counted_unless_it_has_stopped(rig):
    rig.recorder.assume_running(sandbox_record(name, state=State.RUNNING) for name in "stu")
    await rig.happen("t", "killed", time.time())
    await rig.happen("u", "paused", time.time(), running=False)
    await rig.recorder.flush()
    assert (await rig.history.of("a", "s")).created is None and await rig.count("runs") == 1


async def test_samples_wait_to_share_rows_until_their_sandbox_stops(join):
    front, node = await join(), await join(loops=True)
    sample = Sample(time.time(), 1, 0.5, 1, 2, 3, 4, 5)
    await node.happen("s", "created", sample.time)
    node.recorder.add("s", sample)
    node.recorder.add("s", line := LogEntry(sample.time, "info", ""))

    async def has(kind, entry):
        return await front.entries("s", kind) == ([entry], False)

    await until(lambda: has(EntryKind.LOG, line))
    assert not await has(EntryKind.SAMPLE, sample)
    await node.happen("s", "killed", time.time())
    await until(lambda: has(EntryKind.SAMPLE, sample))


async def test_an_outage_is_logged_once_and_loses_only_what_is_over_the_limit(
    join, postgres, monkeypatch, caplog
):
    monkeypatch.setattr(backlog, "_MOST_WAITING", 50)
    rig, now = await join(loops=True), time.time()
    for name in ("s", "loud"):
        await rig.happen(name, "created", now)
    lines = [LogEntry(now, "info", str(number)) for number in range(3)]
    postgres.crash()
    try:
        for line in lines:
            rig.recorder.add("s", line)
            await rig.recorder.flush()
        for _ in range(60):
            rig.recorder.add("loud", lines[0])
        await rig.recorder.flush()
        with pytest.raises(Unavailable):
            await rig.kinds()
    finally:
        postgres.start()
    found = await asyncio.wait_for(rig.history.next_events("a", 0), 30 * PATIENCE)
    assert len(found) == 2 and await rig.entries("s", EntryKind.LOG) == (lines, False)
    assert await rig.entries("loud", EntryKind.LOG) == ([], False)
    assert caplog.text.count("cannot be written") == 1 and "Traceback" not in caplog.text


async def test_a_batch_whose_answer_was_lost_arrives_once(join, monkeypatch):
    front, node = await join(), await join()
    await node.happen("s", "created", NOON)

    async def lose_answer(*arguments):
        await Postgres.value(node.database, *arguments)
        raise Unavailable("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(node.database, "value", lose_answer)
        node.recorder.add("s", LINE)
        await node.recorder.flush()
    assert await front.entries("s", EntryKind.LOG) == ([LINE], False)
    node.recorder.add("s", later := LINE._replace(message="later"))
    await node.recorder.flush()
    assert await front.entries("s", EntryKind.LOG) == ([LINE, later], False)


async def test_at_the_size_limit_the_greediest_loses_floods_then_old_entries_then_events(rig):
    async def cut(size):
        limit = await rig.size() - size
        await rig.repeat(trimming.make_room, limit)
        assert await rig.size() <= limit
        return [name for name in sizes if await rig.entries(name, EntryKind.LOG) == ([], True)]

    sizes = {"quiet": 100, "old": 100, "new": 100, "live": 100, "loud": 1900}
    for moment, (name, count) in enumerate(sizes.items(), NOON):
        for kind in ("created", "updated", "killed")[: 2 if name == "live" else 3]:
            await rig.happen(name, kind, moment, "b" if name == "quiet" else "a")
        for _ in range(count):
            rig.recorder.add(name, LINE)
    await rig.repeat(trimming.make_room, 2**30)
    assert [await cut(1), await cut(1)] == [["loud"], ["old", "loud"]]
    assert await rig.count("events") == 14

    for number in range(100):
        await rig.happen(f"fat{number}", "killed", NOON + 9 + number, metadata={"k": "x" * 6000})
    await rig.kinds()
    await cut(100_000)
    assert await rig.kinds(kinds=("updated",)) == [] and not await rig.history.of("a", "fat0")
    assert await rig.history.of("a", "fat60")
    assert await rig.entries("live", EntryKind.LOG) == ([LINE] * 100, False)
    assert await rig.entries("quiet", EntryKind.LOG, "b") == ([LINE] * 100, False)
    assert await rig.kinds("b") == ["created", "updated", "killed"]


async def test_a_purge_leaves_only_an_owners_usage(rig):
    for owner in "ab":
        await rig.happen(owner, "created", NOON, owner)
        await rig.happen(owner, "killed", NOON + 9, owner)
        rig.recorder.add(owner, LINE)
    await rig.recorder.flush()
    await rig.recorder.purge("a")
    rig.recorder.add("a", LINE)
    assert await rig.entries("a", EntryKind.LOG) is None and await rig.size()
    tables = ["sandboxes", "summaries", "entries", "shares", "meters", "totals", "ends"]
    assert {await rig.count(each) for each in tables} == {1} and await rig.count("events") == 2
    assert [each.owner for each in await rig.history.usage(0, 2**33, "all")] == ["a", "b"]


async def test_with_no_retention_nothing_is_written_or_counted(join, rig):
    await rig.happen("earlier", "created", time.time() - 60)
    off = await join(days=0)
    await off.happen("s", "created", NOON)
    off.recorder.add("earlier", LINE)
    assert await off.entries("earlier", EntryKind.LOG) == ([], False)
    assert await off.history.usage(0, 2**33, "all") == [] and await off.count("sandboxes") == 1


async def test_a_front_joins_the_history_with_records_alone(rig):
    async def load_record(owner, name):
        if (owner, name) != ("a", "live"):
            raise NotFound(name)
        return sandbox_record(name)

    histories = StoredHistories(rig.history, load_record)
    await rig.happen("ended", "killed", NOON)
    rig.recorder.add("ended", LINE)
    assert (await histories.of("a", "ended")).latest.kind == "killed"
    assert (await histories.of("a", "live")).latest.kind == "updated"
    assert [await histories.logs("a", name) for name in ("ended", "live")] == [[LINE], []]
    with pytest.raises(NotFound):
        await histories.logs("b", "ended")
