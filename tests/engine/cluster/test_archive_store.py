import asyncio
import os

import pytest

from engine.errors import CheckpointUnusable, ShuttingDown, StoreFull, Unavailable, WrongPlatform
from engine.store.extents import read_extents, unshared_bytes
from engine.store.seals import WINDOW
from tests.support.archive import MIB, contents, noise, open_stores, overwrite, save
from tests.support.filesystems import mounted


@pytest.fixture(scope="module")
def xfs(tmp_path_factory):
    with mounted(tmp_path_factory.mktemp("archive") / "xfs", "xfs", 1024) as directory:
        yield directory


@pytest.fixture
async def stores(postgres, tmp_path, xfs):
    async with open_stores(postgres, tmp_path / "bucket", xfs) as opened:
        yield opened


@pytest.fixture
async def pause(stores):
    """A published pause, whose node is `stores.origin`."""
    node = stores.origin = stores.node()
    saved = await save(node, await stores.template(node))
    await node.publish(saved.id)
    return saved


def hold_puts(stores, monkeypatch):
    """Make the next segment wait for the second event, once it has set the first."""
    reached, go, put = asyncio.Event(), asyncio.Event(), stores.archive.put

    async def held(*arguments):
        reached.set()
        await go.wait()
        await put(*arguments)

    monkeypatch.setattr(stores.archive, "put", held)
    return reached, go


async def test_each_pause_is_one_small_difference_from_its_booted_template(stores):
    one, other = stores.node(), stores.node()
    template = await stores.template(one)
    await one.publish(template.id)
    before = stores.objects()
    second = await save(one, await save(one, template), writes={MIB + WINDOW: bytes(WINDOW)})
    await one.publish(second.id)
    assert (await stores.archive.find(second.id))[1:4] == (template.id, "here", 2)
    assert sum(each.stat().st_size for each in stores.objects() - before) < 12_000

    copy, base = await other.load(second.id, "team"), await other.load(template.id, "team")
    assert contents(copy) == contents(second)
    assert copy.file("kernel").path.samefile(base.file("kernel").path)
    with open(copy.file("memory").path) as own, open(base.file("memory").path) as shared:
        assert unshared_bytes(read_extents(own.fileno()), read_extents(shared.fileno())) == WINDOW

    third = await save(other, copy)
    await other.publish(third.id)
    assert contents(await one.load(third.id, "team")) == contents(third)
    assert await one.archived([third.id, "none"]) == {third.id}
    assert await one.bases_in_use([template.id, third.id]) == {template.id}
    assert len(stores.objects("*.part.*")) == 1


async def test_a_part_that_the_node_has_is_not_downloaded(stores, pause):
    node = stores.node()
    own = stores.parts(node)["kernel"].path
    stores.objects("*.part.*").pop().unlink()
    assert (await node.load(pause.id, "team")).file("kernel").path.samefile(own)


async def test_chains_are_short_and_leave_room_for_pauses(stores):
    node, top, depths = stores.node(), None, []
    for _ in range(6):
        top = await save(node, top, template=True)
        paused = await save(node, top)
        await node.publish(paused.id)
        depths.append((await stores.archive.find(paused.id)).depth)
    assert depths == [1, 2, 3, 4, 1, 2]
    assert contents(await stores.node().load(paused.id, "team")) == contents(paused)


@pytest.mark.parametrize("fate", ["deleted", "damaged"])
async def test_a_checkpoint_whose_base_is_unusable_goes_whole(stores, fate):
    node = stores.node()
    template = await stores.template(node)
    saved = await save(node, template)
    if fate == "deleted":
        await node.delete([template.id])
    else:
        overwrite(template.file("memory").path, b"")
    await node.publish(saved.id)
    assert (await stores.archive.find(saved.id)).base is None
    assert contents(await stores.node().load(saved.id, "team")) == contents(saved)


async def test_callers_share_a_transfer_that_outlives_any_of_them(stores, monkeypatch):
    node, other = stores.node(), stores.node()
    saved = await save(node, memory=False)
    reached, go = hold_puts(stores, monkeypatch)
    first, second = (asyncio.create_task(node.publish(saved.id)) for _ in range(2))
    await reached.wait()
    first.cancel()
    await node.collect([])
    with pytest.raises(Unavailable, match="has not uploaded it yet"):
        await other.load(saved.id, "team")
    go.set()
    await second
    assert len(stores.objects()) == 2

    names, get = [], stores.archive.get
    monkeypatch.setattr(stores.archive, "get", lambda *each: names.append(each[1]) or get(*each))
    await asyncio.gather(*(other.load(saved.id, "team") for _ in range(5)))
    assert names.count("disk.0") == 1


async def test_closing_abandons_an_upload(stores, monkeypatch):
    node = stores.node()
    saved, (reached, _) = await save(node), hold_puts(stores, monkeypatch)
    publishing = asyncio.create_task(node.publish(saved.id))
    await reached.wait()
    await node.close()
    with pytest.raises(ShuttingDown):
        await publishing
    assert not await node.archived([saved.id])
    assert not node.is_pinned(saved.id)


async def test_another_platform_gets_only_the_disk(stores, pause):
    node = stores.node("there")
    for _ in range(2):
        with pytest.raises(WrongPlatform, match=r"its disk can still be booted$") as raised:
            await node.load(pause.id, "team")
        disk = await node.load(pause.id, "team", disk_only=True)
    assert raised.value.name == "here"
    assert disk.file("disk").path.read_bytes() == contents(pause)["disk"]

    (disk.directory / "memory").write_bytes(bytes(8 * MIB))  # For `save` to clone.
    rebooted = await save(node, disk, parts=stores.parts(node), writes={0: noise(8 * MIB)})
    await node.publish(rebooted.id)
    third = stores.node("there")
    assert contents(await third.load(rebooted.id, "team")) == contents(rebooted)
    assert not (third.root / "checkpoints" / pause.manifest.base / "memory").exists()


async def test_memory_follows_a_disk_and_only_its_owner_loads_it(stores, pause):
    node = stores.node()
    await node.load(pause.id, "team", disk_only=True)
    assert contents(await node.load(pause.id, "team")) == contents(pause)
    with pytest.raises(CheckpointUnusable, match="another checkpoint or owner"):
        await node.load(pause.id, "stranger")
    with pytest.raises(CheckpointUnusable, match=r"another store\.key"):
        await stores.node(key=b"other").load(pause.id, "team")


@pytest.mark.parametrize("name", ["manifest", "disk.0", "memory.0", "state.0", "kernel"])
async def test_a_damaged_object_is_named_and_never_restored(stores, pause, name):
    sibling = await save(stores.origin, pause)
    await stores.origin.publish(sibling.id)
    if name == "kernel":
        (path,), swapped = stores.objects("*.part.*"), await stores.object(sibling, "disk.0")
    else:
        path, swapped = await stores.object(pause, name), await stores.object(sibling, name)
    good, node = path.read_bytes(), stores.node()
    middle = len(good) // 2
    flipped = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    for bad in [flipped, good[:middle], b"", swapped.read_bytes(), None]:
        path.unlink() if bad is None else path.write_bytes(bad)
        with pytest.raises(CheckpointUnusable, match=f"object store, its {name.split('.')[0]} "):
            await node.load(pause.id, "team")
        assert pause.id not in node.ids()
        assert not os.listdir(node.root / "transfers")
    path.write_bytes(good)
    assert contents(await node.load(pause.id, "team")) == contents(pause)


@pytest.mark.parametrize("name", ["manifest.json", "memory", "kernel"])
async def test_a_damaged_local_copy_is_fetched_again(stores, pause, name):
    node = stores.node()
    overwrite((await node.load(pause.id, "team")).directory / name, b"rot")
    assert contents(await node.load(pause.id, "team")) == contents(pause)


async def test_damage_to_the_only_copy_is_reported(stores):
    node = stores.node()
    saved = await save(node)
    overwrite(saved.file("disk").path, b"rot")
    for call in (node.load(saved.id, "team"), node.publish(saved.id)):
        with pytest.raises(CheckpointUnusable, match="its disk file has 3 bytes"):
            await call


async def test_a_full_store_refuses_a_download_and_a_restart_clears_half_of_one(stores, pause):
    node = stores.node()
    with node.reserved(node.free_mib() - node.space.floor_mib), pytest.raises(StoreFull):
        await node.load(pause.id, "team")
    (node.root / "transfers" / "half").mkdir()
    await stores.node(home=node.root.parent).load(pause.id, "team")
    assert not os.listdir(node.root / "transfers")


async def test_a_manifest_is_read_alone(stores, pause):
    node = stores.node()
    assert await asyncio.to_thread(node.manifest, pause.id) == pause.manifest
    assert not node.ids()
    with pytest.raises(CheckpointUnusable, match="missing"):
        await asyncio.to_thread(node.manifest, "none")


@pytest.mark.parametrize("leaves_mount_point", [False, True])
async def test_a_directory_that_has_gone_is_an_outage(stores, pause, leaves_mount_point):
    node, later = stores.node(), await save(stores.origin, pause)
    away = stores.bucket.rename(stores.bucket.with_name("away"))
    if leaves_mount_point:
        stores.bucket.mkdir()
    calls = [node.load(pause.id, "team"), stores.origin.publish(later.id), stores.archive.check()]
    for call in [*calls, asyncio.to_thread(node.manifest, pause.id)]:
        with pytest.raises(Unavailable, match="object store is unavailable"):
            await call
    await stores.origin.load(pause.id, "team")
    away.rename(stores.bucket)  # This fails if anything was written there.
    await stores.archive.check()
    await stores.origin.publish(later.id)
    await node.load(later.id, "team")


async def test_eviction_takes_the_least_recently_loaded_that_can_come_back(stores, monkeypatch):
    node = stores.node()
    new, old, kept, pinned, unpublished = [(await save(node)).id for _ in range(5)]
    await node.publish(new, old, kept, pinned)
    for each in (old, new):
        await node.load(each, "team")
    monkeypatch.setattr(node, "free_mib", lambda: 5 - len(node.ids()))
    with node.pinned(pinned):
        await node.evict({kept}, 5)
        assert len(node.ids()) == 5
        await node.evict({kept}, 1, idle_s=0)
        assert node.ids() == {new, kept, pinned, unpublished}
        loading = asyncio.create_task(node.load(old, "team"))
        await node.evict({kept}, 5, idle_s=0)
    await loading
    assert node.ids() == {old, kept, pinned, unpublished}


async def test_a_deletion_spares_only_what_is_pinned_after_it_began(stores):
    node = stores.node()
    early, late = [(await save(node)).id for _ in range(2)]
    with node.pinned(early):
        deleting = asyncio.create_task(node.delete([early, late]))
        await asyncio.sleep(0)
        with node.pinned(late):
            await deleting
    assert node.ids() == {late}


async def test_a_fetched_part_goes_with_its_last_checkpoint(stores, pause):
    node = stores.node()
    await node.load(pause.id, "team")
    await node.delete(node.ids())
    assert not [each for each in node.root.rglob("*") if each.is_file()]


async def test_an_old_manifest_gains_its_lineage(stores):
    node = stores.node()
    old = await save(node, await save(node))
    assert b'"base"' not in (old.directory / "manifest.json").read_bytes()
    node.set_lineage(old.id, base=old.manifest.parent, template=True)
    await node.publish(old.id)
    assert (await stores.archive.find(old.id)).base == old.manifest.parent
    assert (await save(node, await node.load(old.id, "team"))).manifest.base == old.id
