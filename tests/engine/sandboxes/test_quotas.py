"""A team's use of the disk, with real records and checkpoints but no VMs."""

import os

import pytest
from msgspec.structs import replace

from engine.errors import OverQuota
from engine.host.volume import Volume
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.quotas import Limits, Quotas
from engine.store.checkpoints import CheckpointStore
from engine.store.tables import Tables
from engine.templates.builds.cache import BuildCache
from tests.support.records import SHAPE, sandbox_record, template_record

MIB = 2**20


class Host:
    def __init__(self, home, tables):
        (home / "store").mkdir(exist_ok=True)
        self.tables, self.index = tables, SandboxIndex([])
        self.store = CheckpointStore(Volume(home, None), b"key")
        cache = BuildCache(tables.layers, self.store, home / "uploads", 0)
        self.quotas = Quotas(tables, self.store, self.index, cache)

    async def save(self, owner, *mebibytes):
        with self.store.draft() as draft:
            (draft / "disk").write_bytes(b"".join(mebibytes))
            return (await self.store.finish(draft, owner=owner, shape=SHAPE)).id

    async def pause(self, name, owner, *mebibytes):
        record = sandbox_record(name, owner, checkpoint_id=await self.save(owner, *mebibytes))
        await self.tables.sandboxes.put(record)
        return record

    async def publish(self, name, owner, checkpoint_id):
        await self.tables.templates.put(template_record(name, owner, checkpoint_id))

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


async def test_each_manifest_is_read_once_even_across_a_restart(host, tmp_path, monkeypatch):
    for number in range(20):
        await host.pause(f"old{number}", "a", os.urandom(MIB))
    assert await host.saved_mib("a") == 20
    newest = await host.pause("newest", "a", os.urandom(MIB))

    restarted = Host(tmp_path, await Tables.open(tmp_path / "sandboxes.db"))
    restarted.quotas.limits["a"] = Limits(sandboxes=1, disk_mib=21)
    read, manifest = [], restarted.store.manifest
    monkeypatch.setattr(
        restarted.store, "manifest", lambda name: read.append(name) or manifest(name)
    )
    with pytest.raises(OverQuota, match="uses 21 MiB"):
        await restarted.quotas.require_disk("a")
    await restarted.tables.close()
    assert read == [newest.checkpoint_id]


async def test_a_checkpoint_is_charged_once_it_is_no_longer_a_built_in_templates(host):
    base = await host.save("", os.urandom(MIB))
    await host.publish("base", "", base)
    await host.tables.sandboxes.put(sandbox_record("running", checkpoint_id=base))
    assert await host.saved_mib("a") == 0
    await host.publish("base", "", await host.save("", os.urandom(MIB)))
    assert await host.saved_mib("a") == 1
