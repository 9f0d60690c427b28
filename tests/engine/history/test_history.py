"""The history on real SQLite files, with made-up sandboxes and times."""

import asyncio
import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.config import HistoryConfig
from engine.egress.messages import Decision
from engine.history import metering, trimming
from engine.history.database import HistoryDatabase
from engine.history.entries import (
    MOST_KEPT,
    EntryKind,
    LogEntry,
    ProcessEnd,
    ProcessStart,
    Sample,
    pair_processes,
)
from engine.history.events import EventQuery, describe
from engine.history.recorder import Recorder
from engine.history.service import History
from engine.records import Cause, Loss, Shape, State
from engine.store.repository import Put
from engine.store.sqlite import SqliteRepository
from engine.util import failpoints
from engine.util.tasks import Tasks
from tests.support.records import sandbox_record

HOUR, DAY = 3600, 86400
NOON = 1_700_000_000 // DAY * DAY + 12 * HOUR  # Of 2023-11-14.


class Rig:
    def __init__(self, database, repository, config):
        self.database, self.repository = database, repository
        self.recorder = Recorder(database, repository, config, Tasks())
        self.history = History(database, self.recorder)

    async def happen(self, name, kind, at, owner="a", *, running=True, seen=True, **fields):
        record = sandbox_record(
            name, owner, state=State.RUNNING if running else State.PAUSED, **fields
        )
        made = describe(record, kind, Cause("timeout" if kind == "killed" else "request"))
        ended_at = at if made.event.ends_run and seen else None
        event = replace(made.event, time=at, run_ended_at=ended_at)
        await self.recorder.commit(Put(Loss("any", "a", "")), replace(made, event=event))

    async def kinds(self, owner="a", **query):
        found = await self.history.events(owner, EventQuery(ascending=True, **query), 100)
        return [each.event.kind for each in found]

    async def entries(self, name, kind, owner="a"):
        return await self.history.entries(owner, name, kind)

    async def repeat(self, step, *arguments):
        await self.recorder.flush()
        while await self.database.write(lambda db: step(db, *arguments)):
            pass

    async def count(self, table):
        return await self.database.read(
            lambda db: db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
        )


@contextlib.asynccontextmanager
async def opened(home, **config):
    repository = await SqliteRepository.open(home / "sandboxes.db")
    database = await HistoryDatabase.open(home / "history.db")
    try:
        yield Rig(database, repository, HistoryConfig(**config))
    finally:
        await database.close()
        await repository.close()


@pytest.fixture
async def rig(tmp_path):
    async with opened(tmp_path) as rig:
        yield rig


@pytest.fixture
def arm(tmp_path, monkeypatch):
    monkeypatch.setattr(failpoints, "_DIRECTORY", tmp_path)
    return lambda point: (tmp_path / point).write_text("ENOSPC")


@pytest.mark.parametrize("point", ["history.writing", "history.written"])
async def test_events_arrive_exactly_once_wherever_the_move_is_cut_short(tmp_path, arm, point):
    async with opened(tmp_path) as rig:
        await rig.happen("s", "created", NOON)
        for number in range(450):
            await rig.happen("s", "updated", NOON + number)
        arm(point)
        await rig.recorder.flush()
        assert await rig.repository.events(1)
        await rig.happen("s", "killed", NOON + 500)
    async with opened(tmp_path) as rig:
        assert await rig.kinds(offset=449) == ["updated", "updated", "killed"]
        assert await rig.count("events") == 452 and not await rig.repository.events(1)
        assert (await rig.history.totals(["a"]))["a"] == ((500, 500, 500 * 128), {"timeout": 1})


async def test_entries_wait_and_can_be_read_while_the_disk_is_full(rig, arm):
    await rig.happen("s", "created", NOON)
    lines = [LogEntry(NOON + number, "info", f"é\0'\"{number}") for number in range(3)]
    for line in lines:
        rig.recorder.add("s", line)
        if line is lines[1]:
            arm("history.writing")
        assert await rig.entries("s", EntryKind.LOG) == (lines[: lines.index(line) + 1], False)
    assert await rig.count("entries") == 3


async def test_an_owner_finds_nothing_of_anothers(rig):
    await rig.happen("s", "created", NOON)
    await rig.happen("s", "killed", NOON + 1)
    assert await rig.kinds() == await rig.kinds(sandbox_id="s") == ["created", "killed"]
    assert await rig.kinds("b") == await rig.kinds("b", sandbox_id="s") == []
    assert await rig.history.of("b", "s") is await rig.entries("s", EntryKind.LOG, "b") is None
    assert await rig.history.ended("b", {}, None, 9) == []


async def test_ended_sandboxes_are_paged_and_found_by_metadata(rig):
    tricky = {"x": '"k":"é"', "k": "other"}
    for number, metadata in enumerate([{"k": "é"}, tricky, {"k": "é", "l": "1"}, {}]):
        await rig.happen(f"s{number}", "killed", NOON + number // 2, metadata=metadata)
    await rig.happen("alive", "created", NOON, metadata={"k": "é"})

    async def ids(metadata, after=None, limit=9):
        return [each.sandbox.id for each in await rig.history.ended("a", metadata, after, limit)]

    assert await ids({}, limit=1) + await ids({}, (NOON + 1, "s3")) == ["s3", "s2", "s1", "s0"]
    assert await ids({"k": "é"}) == ["s2", "s0"] and await ids({"k": "é", "l": "1"}) == ["s2"]


async def test_usage_is_split_at_the_hour_and_follows_pauses_and_new_shapes(rig):
    await rig.happen("s", "created", NOON - 600, shape=Shape(2, 1024))
    await rig.happen("s", "updated", NOON + 100, shape=Shape(4, 1024))
    await rig.happen("s", "paused", NOON + 300, running=False)
    await rig.happen("s", "killed", NOON + DAY, running=False)
    assert await rig.history.usage(0, 2**33, "hour") == [
        ("2023-11-14T11:00Z", "a", (600, 1200, 600 * 1024)),
        ("2023-11-14T12:00Z", "a", (300, 200 + 800, 300 * 1024)),
    ]
    assert await rig.history.usage(0, NOON, "month") == [("2023-11", "a", (600, 1200, 600 * 1024))]


async def test_a_sandbox_lost_while_the_server_was_down_counts_until_it_was_last_seen(rig):
    await rig.happen("s", "created", NOON)
    await rig.repeat(metering.count_until, NOON + 50)
    await rig.happen("s", "killed", NOON + DAY, seen=False)
    assert (await rig.history.of("a", "s")).latest.run_ended_at == NOON + 50
    assert (await rig.history.totals(["a"]))["a"].use.sandbox_s == 50


async def test_a_sandbox_that_is_older_than_the_history_is_counted_from_now_on(rig):
    rig.recorder.assume_running(
        [sandbox_record("s", state=State.RUNNING), sandbox_record("paused")]
    )
    await rig.recorder.flush(counting=True)
    await rig.happen("s", "killed", time.time() + 100)
    assert (await rig.history.totals(["a"]))["a"].use.sandbox_s == pytest.approx(100, abs=30)
    assert (await rig.history.of("a", "s")).created is None and await rig.count("sandboxes") == 1


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.booleans()), max_size=12))
def test_any_lifecycle_gives_the_use_and_activity_of_a_simple_model(tmp_path_factory, steps):
    async def check():
        now, running, seen, used, changes = NOON - 60, set(), set(), 0, []
        async with opened(tmp_path_factory.mktemp("history")) as rig:
            for name, wait_s, counting in steps:
                now, used = now + wait_s, used + wait_s * len(running)
                if counting:
                    await rig.repeat(metering.count_until, now)
                kind = "paused" if name in running else "resumed" if name in seen else "created"
                await rig.happen(str(name), kind, now, running=kind != "paused")
                running, seen = running ^ {name}, seen | {name}
                changes.append((now, len(running), kind != "paused"))
            await rig.repeat(metering.count_until, now)
            assert (await rig.history.totals(["a"]))["a"].use.sandbox_s == used
            for start, most, starts in await rig.history.activity("a", NOON - 90, 20, 30):
                before = [0, *(count for at, count, _ in changes if at < start)][-1]
                within = [each for each in changes if start <= each[0] < start + 30]
                assert most == max([before, *(count for _, count, _ in within)])
                assert starts == sum(began for _, _, began in within)

    asyncio.run(check())


async def test_samples_are_thinned_with_age_and_all_goes_after_the_retention(rig):
    await rig.happen("s", "created", NOON)
    await rig.happen("s", "killed", NOON + HOUR)
    await rig.happen("paused", "paused", NOON, running=False)
    for moment in range(NOON, NOON + HOUR, 5):
        rig.recorder.add("s", Sample(moment, 1, 0.5, 1, 2, 3, 4, 5))
    left = []
    for age_s in (HOUR, 2 * HOUR + 1, 2 * DAY):
        await rig.repeat(trimming.expire, NOON + age_s, 7 * DAY)
        left.append(len((await rig.entries("s", EntryKind.SAMPLE))[0]))
    assert left == [720, 60, 4]

    await rig.repeat(trimming.expire, NOON + 8 * DAY, 7 * DAY)
    assert await rig.history.of("a", "s") is None and await rig.history.of("a", "paused")
    assert [await rig.count(each) for each in ("events", "entries", "activity")] == [0, 0, 0]
    assert (await rig.history.usage(0, 2**33, "all"))[0].use.sandbox_s == HOUR


async def test_a_flood_keeps_its_first_and_newest_entries_and_says_that_some_are_gone(rig):
    await rig.happen("s", "created", NOON)
    for number in range(12_000):
        rig.recorder.add("s", Decision(NOON, "dns", False, str(number)))
        if number % 1500 == 0:
            await rig.recorder.flush()
    kept, dropped = await rig.entries("s", EntryKind.DECISION)
    assert [int(each.reason) for each in kept] == [*range(1000), *range(3000, 12_000)]
    assert dropped and len(kept) == MOST_KEPT[EntryKind.DECISION]
    assert await rig.entries("s", EntryKind.LOG) == ([], False)


async def test_at_the_size_limit_the_greediest_pays_and_with_its_events_last(rig):
    line = LogEntry(NOON, "info", "x" * 500)
    sizes = {("b", "quiet"): 100, ("a", "small"): 10, ("a", "loud1"): 1900, ("a", "loud2"): 1800}
    for (owner, name), count in sizes.items():
        for kind in ("created", "updated", "killed"):
            await rig.happen(name, kind, NOON, owner)
        for _ in range(count):
            rig.recorder.add(name, line)
    await rig.repeat(trimming.make_room, 2**20)
    kept = [await rig.entries(name, EntryKind.LOG, owner) for owner, name in sizes]
    assert [(len(lines), dropped) for lines, dropped in kept] == [
        (100, False),
        (10, False),
        (0, True),
        (0, True),
    ]
    assert await rig.count("events") == 12

    for number in range(300):
        await rig.happen(f"fat{number}", "killed", NOON + number, metadata={"k": "x" * 6000})
    rig.recorder.add("fat299", line)
    await rig.repeat(trimming.make_room, 2**20)
    assert await rig.entries("fat299", EntryKind.LOG) == ([line], False)
    assert await rig.history.of("a", "fat299") and not await rig.history.of("a", "fat0")
    assert await rig.kinds("b") == ["created", "updated", "killed"]
    assert len((await rig.entries("quiet", EntryKind.LOG, "b"))[0]) == 100


async def test_at_the_size_limit_the_entries_of_the_sandboxes_that_ended_first_go_first(rig):
    for number in range(30):
        await rig.happen(str(number), "killed", NOON + number)
        for _ in range(100 + number):
            rig.recorder.add(str(number), LogEntry(NOON, "info", "x" * 500))
    await rig.repeat(trimming.make_room, 2**20 * 3 // 2)
    dropped = [(await rig.entries(str(number), EntryKind.LOG))[1] for number in range(30)]
    assert dropped == sorted(dropped, reverse=True) and dropped[0] and not dropped[-1]
    assert await rig.count("events") == 30


async def test_a_purge_leaves_only_an_owners_usage(rig):
    for owner in "ab":
        await rig.happen(owner, "created", NOON, owner)
        await rig.happen(owner, "killed", NOON + 9, owner)
        rig.recorder.add(owner, LogEntry(NOON, "info", ""))
    await rig.recorder.purge("a")
    assert [await rig.count(each) for each in ("sandboxes", "events", "entries", "shares")] == [
        1,
        2,
        1,
        1,
    ]
    assert [each.owner for each in await rig.history.usage(0, 2**33, "all")] == ["a", "b"]


async def test_with_no_retention_nothing_is_written(tmp_path):
    async with opened(tmp_path, days=0) as rig:
        await rig.happen("s", "created", NOON)
        rig.recorder.add("s", LogEntry(NOON, "info", ""))
        await rig.recorder.flush(counting=True)
        assert await rig.repository.get(Loss, "any") and await rig.count("sandboxes") == 0


def test_an_end_belongs_to_the_last_start_of_its_pid_and_counts_once():
    first, again, other = ProcessStart(1, 7), ProcessStart(4, 7), ProcessStart(2, 8)
    entries = [ProcessEnd(0, 7), first, other, ProcessEnd(3, 7, 1), ProcessEnd(3, 7, 2), again]
    assert pair_processes(entries) == [(first, ProcessEnd(3, 7, 1)), (other, None), (again, None)]
