"""A team's use of the disk, with real records and checkpoints but no VMs."""

import os

import pytest
from msgspec.structs import replace

from engine.errors import OverQuota
from engine.host.volume import Volume
from engine.records import Build, Environment, Options, SandboxRecord, Shape, State, Template
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.quotas import Limits, Quotas
from engine.sandboxes.sandbox import Sandbox
from engine.store.checkpoints import CheckpointStore
from engine.store.tables import Tables
from engine.templates.builds.cache import BuildCache

SHAPE = Shape(1, 128)
MIB = 2**20


class Unscannable(dict):
    def values(self):
        raise AssertionError("every record was scanned")

    items = __iter__ = values


class Host:
    def __init__(self, home, tables):
        (home / "store").mkdir()
        self.tables, self.index = tables, SandboxIndex([])
        self.store = CheckpointStore(Volume(home, None), b"key")
        cache = BuildCache(tables.layers, self.store, home / "uploads", 0)
        self.quotas = Quotas(tables, self.store, self.index, cache)

    async def save(self, owner, *mebibytes):
        with self.store.draft() as draft:
            (draft / "disk").write_bytes(b"".join(mebibytes))
            return (await self.store.finish(draft, owner=owner, shape=SHAPE)).id

    async def pause(self, name, owner, *mebibytes):
        record = SandboxRecord(
            id=name,
            owner=owner,
            template_id="base",
            template_name=None,
            options=Options(timeout_s=1),
            environment=Environment(),
            shape=SHAPE,
            disk_mib=len(mebibytes),
            state=State.PAUSED,
            checkpoint_id=await self.save(owner, *mebibytes),
            started_at=0,
            deadline=None,
        )
        await self.tables.sandboxes.put(record)
        self.index.put(Sandbox(record))
        return record

    async def publish(self, name, owner, checkpoint_id):
        build = Build(
            id=name,
            checkpoint_id=checkpoint_id,
            shape=SHAPE,
            disk_mib=1,
            environment=Environment(),
            created_at=0,
            tagged_at=0,
        )
        await self.tables.templates.put(
            Template(id=name, owner=owner, name=name, created_at=0, builds={"default": build})
        )

    async def saved_mib(self, owner):
        return (await self.quotas.disk_use(owner)).saved


@pytest.fixture
async def host(tmp_path):
    tables = await Tables.open(tmp_path / "sandboxes.db")
    yield Host(tmp_path, tables)
    await tables.close()


async def test_shared_blocks_count_once_until_their_last_holder_goes(host):
    base, one, two = (os.urandom(MIB) for _ in range(3))
    await host.publish("base", "", await host.save("", base))
    first = await host.pause("first", "a", base, one)
    await host.pause("second", "a", base, one, two)
    await host.pause("foreign", "b", base, one)
    assert [await host.saved_mib(owner) for owner in "ab"] == [2, 1]
    await host.publish("snapshot", "a", first.checkpoint_id)
    await host.tables.sandboxes.put(replace(first, deadline=1))
    for name in ("first", "second"):
        await host.tables.sandboxes.delete(name)
    assert await host.saved_mib("a") == 1
    await host.tables.templates.delete("snapshot")
    assert [await host.saved_mib(owner) for owner in "ab"] == [0, 1]


async def test_a_create_after_a_pause_reads_one_manifest_and_scans_no_records(host, monkeypatch):
    host.quotas.limits["a"] = Limits(sandboxes=1, disk_mib=21)
    for number in range(20):
        await host.pause(f"old{number}", "a", os.urandom(MIB))
    await host.quotas.require_disk("a")
    newest = await host.pause("newest", "a", os.urandom(MIB))

    read, manifest = [], host.store.manifest
    monkeypatch.setattr(host.store, "manifest", lambda name: read.append(name) or manifest(name))
    monkeypatch.setattr(host.index, "owned_by", Unscannable().values)
    for table in (host.tables.sandboxes, host.tables.templates):
        table.rows = Unscannable(table.rows)
    with pytest.raises(OverQuota, match="uses 21 MiB"):
        await host.quotas.require_disk("a")
    async with host.quotas.one_more_running("a"):
        assert read == [newest.checkpoint_id]
