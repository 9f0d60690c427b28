import asyncio

import pytest

from tests.support.archive import contents, open_stores, save


@pytest.fixture
async def stores(postgres, tmp_path):
    async with open_stores(postgres, tmp_path / "bucket", tmp_path) as opened:
        yield opened


async def sweep(stores, *named, grace_s=0):
    async def referenced(ids):
        return set(named).intersection(ids)

    await asyncio.gather(*(stores.archive.sweep(referenced, grace_s) for _ in range(2)))


async def rows(stores):
    return {each["id"] for each in await stores.database.rows("SELECT id FROM checkpoints")}


async def test_a_template_and_its_parts_outlive_its_differences(stores):
    node = stores.node()
    template = await stores.template(node)
    kept, dropped = await save(node, template), await save(node, template)
    await node.publish(kept.id, dropped.id)
    await sweep(stores, kept.id)
    assert await rows(stores) == {kept.id, template.id, template.manifest.base}
    assert contents(await stores.node().load(kept.id, "team")) == contents(kept)
    await sweep(stores)
    assert not await rows(stores)
    assert not stores.objects()


async def test_the_grace_begins_again_when_a_checkpoint_is_named_or_published(stores):
    node = stores.node()
    named, published, dropped = [(await save(node)).id for _ in range(3)]
    await node.publish(named, published, dropped)
    await sweep(stores, grace_s=60)
    await stores.database.value(
        "UPDATE checkpoints SET unnamed_since = unnamed_since - '1h'::interval"
    )
    await node.publish(published)
    await sweep(stores, named, grace_s=60)
    await sweep(stores, grace_s=60)
    assert await rows(stores) == {named, published}


async def test_an_abandoned_upload_goes_after_the_grace(stores):
    await stores.archive.put(await stores.archive.begin_upload(), "disk.0", b"half")
    await sweep(stores, grace_s=60)
    assert stores.objects()
    await sweep(stores)
    assert not stores.objects()


@pytest.mark.parametrize("spares_upload", [False, True])
async def test_an_upload_that_a_sweep_overtakes_starts_again(stores, monkeypatch, spares_upload):
    node, add = stores.node(), stores.archive.add
    template = await stores.template(node)
    saved = await save(node, template)
    await node.publish(template.id)

    async def overtaken(*arguments):
        monkeypatch.undo()
        if spares_upload:  # Then only its base and its parts go.
            await stores.database.value("UPDATE archive_uploads SET began = 'infinity'")
        await sweep(stores)
        assert not await rows(stores)
        await add(*arguments)

    monkeypatch.setattr(stores.archive, "add", overtaken)
    await node.publish(saved.id)
    assert contents(await stores.node().load(saved.id, "team")) == contents(saved)


async def test_a_new_database_deletes_nothing_of_another(stores, postgres, tmp_path):
    node = stores.node()
    await node.publish((await stores.template(node)).id)
    before = stores.objects()
    async with open_stores(postgres, stores.bucket, tmp_path) as other:
        await other.archive.check()
        await sweep(other)
    assert stores.objects() == before


async def test_rows_are_swept_in_batches(stores):
    await stores.database.value(
        "INSERT INTO checkpoints SELECT n, NULL, '', 0, n FROM generate_series(1, 2500) n"
    )
    await sweep(stores, "7", "2499")
    assert await rows(stores) == {"7", "2499"}
