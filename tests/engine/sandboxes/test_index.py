import asyncio
import contextlib

import pytest

from engine.sandboxes import index as index_module
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.sandbox import Sandbox
from engine.store.repository import SandboxQuery
from engine.store.tables import Tables
from tests.support.records import sandbox_record

NAMES = [f"s{number:03}" for number in range(150)]


@pytest.fixture
async def index(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        tables = await Tables.open(tmp_path / "sandboxes.db")
        stack.push_async_callback(tables.close)
        await tables.sandboxes.put(*map(sandbox_record, NAMES))
        yield SandboxIndex([], tables)


async def test_a_stored_sandbox_is_one_object_while_in_use_and_is_then_let_go(index):
    first, second = await asyncio.gather(index.load("s001"), index.load("s001"))
    assert first is second is index.find("s001") and await index.load("absent") is None
    del first, second
    await asyncio.sleep(0)
    assert index.in_memory("s001") is None


async def test_only_the_most_recently_paused_stay_in_memory(index, monkeypatch):
    monkeypatch.setattr(index_module, "RECENTLY_PAUSED", 2)
    for name in NAMES[:5]:
        index.put(Sandbox(sandbox_record(name)))
    await index.load("s100")  # Merely looking at one pushes no other out.
    assert [name for name in NAMES if index.in_memory(name)] == NAMES[3:5]


async def test_a_sandbox_whose_end_is_not_recorded_yet_is_gone_from_every_view(index):
    index.unrecorded_ends.add("s149")
    assert await index.load("s149") is None
    assert [each.id for each in await index.page("a", SandboxQuery(), None, 2)] == ["s148", "s147"]
    assert [each.id for each in index.owned_by("a", None, True)] == NAMES[:-1]


def test_an_index_without_tables_lists_the_sandboxes_that_it_was_given():
    index = SandboxIndex(Sandbox(sandbox_record(name)) for name in NAMES[:4])
    assert [each.id for each in index.owned_by("a", (0, "s002"), False)] == ["s001", "s000"]
    assert [each.id for each in index.owned_by("a", (0, "s002"), True)] == ["s003"]
