"""Which checkpoints are deleted, with a real store and real records."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from engine.errors import HostError
from engine.host.volume import Volume
from engine.sandboxes.collector import Collector
from engine.store.checkpoints import CheckpointStore
from engine.store.tables import Tables
from engine.util.tasks import Tasks
from tests.support.records import layer_record, sandbox_record, template_record


@pytest.fixture
async def host(tmp_path):
    def collector(verify=None):
        verifying = tasks.spawn((verify or tables.repository.verify)())
        return Collector(store, tables, mock.Mock(), tasks, verifying)

    (tmp_path / "store").mkdir()
    store, tasks = CheckpointStore(Volume(tmp_path, None), b"key"), Tasks()
    for name in ("sandbox", "template", "layer", "stray"):
        (tmp_path / "store/checkpoints" / name).mkdir()
    tables = await Tables.open(tmp_path / "sandboxes.db")
    await tables.sandboxes.put(sandbox_record("s", checkpoint_id="sandbox"))
    await tables.templates.put(template_record("t", "a", "template"))
    await tables.layers.put(layer_record("l", "layer"))
    yield SimpleNamespace(store=store, tables=tables, tasks=tasks, collector=collector)
    await tables.close()


async def test_a_checkpoint_goes_once_it_has_neither_a_record_nor_a_pin(host):
    async def left():
        collector.request()
        await host.tasks.drain()
        return host.store.ids()

    collector = host.collector()
    await collector.sweep()
    assert await left() == {"sandbox", "template", "layer"}
    with host.store.pinned("template"):
        await host.tables.templates.delete("t")
        await host.tables.layers.delete("l")
        assert await left() == {"sandbox", "template"}
    assert await left() == {"sandbox"}


async def test_a_checkpoint_that_gains_a_record_during_the_query_is_kept(host, monkeypatch):
    async def outdated(ids):
        found = await referenced(ids)
        with host.store.pinned("stray"):
            await host.tables.sandboxes.put(sandbox_record("new", checkpoint_id="stray"))
        return found

    referenced = host.tables.repository.referenced
    monkeypatch.setattr(host.tables.repository, "referenced", outdated)
    host.store.released.add("stray")
    host.collector().request()
    await host.tasks.drain()
    assert "stray" in host.store.ids()


async def test_nothing_is_deleted_if_the_database_turns_out_to_be_damaged(host, caplog):
    async def verify():
        await asyncio.sleep(0)
        raise HostError("a page is damaged")

    collector = host.collector(verify)
    host.store.released.add("stray")
    collector.request()
    await collector.sweep()
    await host.tasks.drain()
    assert "stray" in host.store.ids() and "a page is damaged" in caplog.text
