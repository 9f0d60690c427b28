"""Nodes' stores around one archive, with made-up checkpoints in them."""

import contextlib
import os
import random
import tempfile
from pathlib import Path

from engine.cluster import Postgres
from engine.cluster.archive import Archive, SharedStore, open_objects
from engine.host.volume import Volume
from engine.records import Shape
from engine.store import files
from engine.store.parts import import_parts

KEY, MIB = b"k" * 32, 2**20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def contents(checkpoint):
    return {name: (checkpoint.directory / name).read_bytes() for name in checkpoint.manifest.files}


def overwrite(path, content):
    path.chmod(0o644)
    path.write_bytes(content)


async def save(store, parent=None, *, memory=True, template=False, parts=None, writes=None):
    """Make a checkpoint that differs from its parent in `writes`, or else in one page a file."""
    with store.draft() as draft:
        for name in ["disk", "memory"] if memory else ["disk"]:
            changes = writes or {MIB + 4096: os.urandom(4096)}
            if parent and name in parent.manifest.files:
                files.clone(parent.file(name).path, draft / name)
            else:
                files.make_empty(draft / name, 8 * MIB)
                changes = {MIB: noise(MIB, name)} | changes
            with open(draft / name, "r+b") as file:
                for offset, data in changes.items():
                    files.write_at(file.fileno(), data, offset)
        if memory:
            (draft / "state").write_bytes(os.urandom(1000))
        parts = parts or (parent.parts() if parent and memory else None)
        return await store.finish(
            draft, owner="team", shape=Shape(1, 8), parent=parent, parts=parts, template=template
        )


class Stores:
    def __init__(self, database, archive, bucket, disks):
        self.database, self.archive, self.bucket, self.disks = database, archive, bucket, disks

    def node(self, platform="here", home=None, key=KEY):
        volume = Volume(home or Path(tempfile.mkdtemp(dir=self.disks)), None)
        volume.root.mkdir(exist_ok=True)
        store = SharedStore(volume, key, None, self.archive, platform)
        store.root = volume.root
        return store

    def parts(self, node):
        kernel = node.root.parent / "kernel"
        kernel.write_bytes(noise(300_000, "kernel"))
        return import_parts(node.root, {"kernel": kernel})

    async def template(self, node):
        disk = await save(node, memory=False)
        return await save(node, disk, template=True, parts=self.parts(node))

    def objects(self, pattern="*"):
        return set(self.bucket.glob(f"*/uploads/*/{pattern}"))

    async def object(self, checkpoint, name):
        (path,) = self.objects(f"{(await self.archive.find(checkpoint.id)).upload}.{name}")
        return path


@contextlib.asynccontextmanager
async def open_stores(postgres, bucket, disks):
    bucket.mkdir(exist_ok=True)
    database = await Postgres.open(postgres.new_database())
    try:
        archive = await Archive.open(database, open_objects(str(bucket)))
        yield Stores(database, archive, bucket, disks)
    finally:
        await database.close()
