"""What every implementation of `Repository` must do. Add a new one to `opened`."""

import asyncio
import contextlib
import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.cluster import Postgres, migrate_records
from engine.cluster.repository import PostgresRepository
from engine.errors import HostError
from engine.history.events import describe
from engine.records import Layer, Loss, SandboxRecord, State, Template
from engine.store.labels import MAX_LABELLED_PAIRS
from engine.store.repository import Charge, Delete, Forget, Put, Refund, SandboxQuery, Usage
from engine.store.sqlite import SqliteRepository
from tests.support.records import layer_record, sandbox_record, template_record

EVERYTHING = SandboxQuery()


@contextlib.asynccontextmanager
async def in_sqlite(home):
    repository = await SqliteRepository.open(home / "records.db")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(repository.close)
        yield repository


@contextlib.asynccontextmanager
async def in_postgres(postgres, home):
    if not (url := home / "url").exists():
        url.write_text(postgres.new_database())
    database = await Postgres.open(url.read_text())
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(database.close)
        await migrate_records(database)
        yield PostgresRepository(database)


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.database)]
)
def opened(request, tmp_path_factory):
    """Opens the repository that a directory stands for, which by default is a new one."""
    opener = in_sqlite
    if request.param == "postgres":
        opener = functools.partial(in_postgres, request.getfixturevalue("postgres"))
    return lambda home=None: opener(home or tmp_path_factory.mktemp("records"))


async def test_records_come_back_whole_and_in_order_after_a_reopening(opened, tmp_path):
    sandbox, losses = sandbox_record("s", metadata={"k": "é\0'"}), [Loss(n, "a", n) for n in "zab"]
    async with opened(tmp_path) as repository:
        await repository.commit(Put(sandbox), *map(Put, losses))
        await repository.commit(Delete(Loss, "a"), Delete(Loss, "absent"))
    async with opened(tmp_path) as repository:
        await repository.verify()
        assert await repository.get(SandboxRecord, "s") == sandbox
        assert await repository.get(Template, "s") is None
        assert await repository.load(Loss) == [losses[0], losses[2]]


async def test_a_commit_that_fails_changes_nothing(opened):
    async with opened() as repository:
        with pytest.raises(HostError):
            await repository.commit(Put(sandbox_record("s")), Put(Loss("l", None, "")))
        assert await repository.page("a", EVERYTHING, None, 9) == []
        assert await repository.usage("a") == Usage()
        assert await repository.referenced(["saved"]) == set()


async def test_a_window_counts_once_until_its_last_checkpoint_is_refunded(opened):
    first, second = (sandbox_record(name, checkpoint_id=name) for name in ("x", "y"))
    async with opened() as repository:
        await repository.commit(Put(first), Put(second), Put(template_record("t", "b", "x")))
        assert await repository.unsettled("a", ["y"], 9) == {"x": True}
        charges = [Charge("a", "x", [1, -(2**63)]), Charge("a", "y", [1, 3])]
        await repository.commit(*charges, Charge("a", "x", [4]), Charge("a", "unheld", [5]))
        await repository.commit(Refund("a", "x"), Put(replace(first, deadline=1.0)))
        assert await repository.unsettled("a", [], 9) == {}
        assert [await repository.usage(each) for each in "ab"] == [Usage(2, 3), Usage(0, 0)]

        await repository.commit(Delete(SandboxRecord, "y"))
        assert await repository.referenced(["x", "y"]) == {"x"}
        assert await repository.unsettled("a", ["y"], 9) == {"y": False}
        await repository.commit(Refund("a", "y"))
        assert await repository.usage("a") == Usage(1, 2)


OWNERS, CHECKPOINTS = st.sampled_from("ab"), st.sampled_from("wxyz")
TIMES = st.sampled_from([0.0, 1.0, 1.0000004, 1798563461.1234567, 1798563461.1234570])
PAIRS = st.dictionaries(st.sampled_from(["k", "k\0", "é"]), st.sampled_from(["", "v", "%"]))
MANY = {str(number): "" for number in range(MAX_LABELLED_PAIRS + 1)}
METADATA = PAIRS | PAIRS.map(lambda pairs: pairs | MANY)
IDS = st.sampled_from("123456")
CHANGES = st.one_of(
    *[
        st.builds(
            sandbox_record,
            IDS,
            OWNERS,
            metadata=METADATA,
            state=st.sampled_from(State),
            template_id=st.sampled_from("tu"),
            checkpoint_id=CHECKPOINTS,
            started_at=TIMES,
            deadline=st.none() | TIMES,
        ).map(Put)
        for _ in range(3)
    ],
    st.builds(template_record, IDS, st.just("a"), CHECKPOINTS, CHECKPOINTS).map(Put),
    st.builds(layer_record, IDS, CHECKPOINTS).map(Put),
    st.builds(Delete, st.sampled_from([SandboxRecord, Template, Layer]), IDS),
)
QUERIES = st.builds(
    SandboxQuery,
    st.none() | st.booleans(),
    st.just({}) | METADATA,
    st.none() | st.sampled_from("tu"),
    st.none() | TIMES,
    st.booleans(),
)


def place(record):
    return record.started_at, record.id


async def all_pages(repository, owner, query, size):
    found = []
    while page := await repository.page(owner, query, place(found[-1]) if found else None, size):
        assert len(page) <= size
        found += page
    return found


def is_selected(record, owner, query):
    metadata = record.options.metadata
    return (
        record.owner == owner
        and query.paused in (None, record.state == "paused")
        and all(metadata.get(key) == value for key, value in query.metadata.items())
        and query.template_id in (None, record.template_id)
        and round(record.started_at, 6) >= (query.started_since or 0)
    )


@settings(max_examples=60)
@given(st.lists(CHANGES, min_size=8, max_size=30), st.lists(QUERIES, min_size=4), TIMES)
def test_every_query_agrees_with_a_scan_of_the_records(opened, changes, queries, now):
    stored = {SandboxRecord: {}, Template: {}, Layer: {}}
    for change in changes:
        if isinstance(change, Put):
            stored[type(change.record)][change.record.id] = change.record
        else:
            stored[change.kind].pop(change.id, None)
    sandboxes = sorted(stored[SandboxRecord].values(), key=place)
    paused = [each for each in sandboxes if each.state == "paused"]
    named = {each.checkpoint_id for each in (*sandboxes, *stored[Layer].values())}
    named = named.union(*(each.checkpoint_ids for each in stored[Template].values()))

    async def check():
        async with opened() as repository:
            await repository.commit(*changes)
            for owner, query in itertools.product("ab", [EVERYTHING, *queries]):
                wanted = [each for each in sandboxes if is_selected(each, owner, query)]
                found = await all_pages(repository, owner, query, 2)
                assert found == (wanted if query.ascending else wanted[::-1])
            for owner in "ab":
                usage = await repository.usage(owner)
                assert usage.paused == sum(each.owner == owner for each in paused)
            unpaused = sorted(await repository.unpaused(), key=place)
            assert unpaused == [each for each in sandboxes if each not in paused]
            due = {each.id for each in paused if each.deadline is not None and each.deadline <= now}
            assert set(await repository.overdue(now, 9)) == due
            assert await repository.referenced("wxyz") == named

    asyncio.run(check())


async def test_events_wait_in_the_order_of_their_commits_until_they_are_forgotten(opened, tmp_path):
    sandbox = sandbox_record("s")
    events = [describe(sandbox, "updated") for _ in range(4)]
    async with opened(tmp_path) as repository:
        for event in events[:3]:
            await repository.commit(Put(sandbox), Put(event))
        await repository.commit(Forget([events[0].id, "absent"]))
    async with opened(tmp_path) as repository:
        await repository.commit(Delete(SandboxRecord, "s"), Put(events[3]))
        assert (
            await repository.events(9) == events[1:] and await repository.events(1) == events[1:2]
        )
