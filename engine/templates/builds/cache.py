"""What builds can reuse: each team's layers and uploads, within one limit of size."""

import asyncio
import collections
import contextlib
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from engine.errors import CheckpointUnusable, InvalidRequest, explained
from engine.records import Layer
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import Checkpoint
from engine.store.tables import Table

MAX_UPLOAD_BYTES = 4 * 2**30
MAX_CONCURRENT_UPLOADS = 16
_BATCH_BYTES = 1024 * 1024


class BuildCache:
    def __init__(
        self, layers: Table[Layer], store: CheckpointStore, uploads: Path, limit_mib: int
    ) -> None:
        self._layers, self._store, self._limit = layers, store, limit_mib * 2**20
        self._uploads, self._drafts = uploads, uploads / "drafts"
        shutil.rmtree(self._drafts, ignore_errors=True)
        uploads.mkdir(mode=0o700, exist_ok=True)
        self._drafts.mkdir(mode=0o700)
        self._needed: collections.Counter[Path] = collections.Counter()
        # Uploads over the limit wait rather than fail, since an SDK may send all of a template's
        # uploads at once.
        self._receiving = collections.defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)
        )
        self._changing = asyncio.Lock()

    async def find(self, key: str) -> tuple[Layer, Checkpoint] | None:
        """Return the cached layer for `key` and its checkpoint, if they are usable.

        The caller must pin the checkpoint before its next `await`.
        """
        if layer := self._layers.rows.get(key):
            with contextlib.suppress(CheckpointUnusable), self._store.pinned(layer.checkpoint_id):
                return layer, await self._store.load(layer.checkpoint_id, layer.owner)
        return None

    async def add(self, layer: Layer) -> None:
        async with self._changing:
            await self._layers.put(layer)

    async def touch(self, keys: Iterable[str]) -> None:
        """Mark a build's layers as used.

        They all get the same time, so that none is evicted before the layers above it.
        """
        async with self._changing:
            rows, now = self._layers.rows, time.time()
            await self._layers.put(
                *(replace(rows[key], used_at=now) for key in keys if key in rows)
            )

    async def trim(self, *, everything: bool = False) -> int:
        """Evict the least recently used entries until the cache fits, and return the bytes freed.

        An upload that a build needs is never evicted.
        """
        async with self._changing:
            entries: list[tuple[float, int, int, Path | str]] = [
                (each.used_at, -each.depth, each.added_bytes, each.id)
                for each in self._layers.rows.values()
            ]
            for path, status in await asyncio.to_thread(self._list_uploads):
                entries.append((status.st_mtime, 0, status.st_size, path))
            excess = at_first = sum(entry[2] for entry in entries) - self._limit
            for _, _, size, name in sorted(entries, key=lambda entry: entry[:2]):
                if excess <= 0 and not everything:
                    break
                if isinstance(name, str):
                    await self._layers.delete(name)
                elif name in self._needed:
                    continue
                else:
                    name.unlink(missing_ok=True)
                excess -= size
        return at_first - excess

    async def erase(self, owner: str) -> None:
        async with self._changing:
            for layer in self._layers.owned_by(owner):
                await self._layers.delete(layer.id)
            for path, _ in await asyncio.to_thread(self._list_uploads):
                if path.stem == owner:
                    path.unlink(missing_ok=True)

    async def size_of(self, owner: str) -> int:
        async with self._changing:
            uploads = await asyncio.to_thread(self._list_uploads)
        sizes = [status.st_size for path, status in uploads if path.stem == owner]
        layers = (each for each in self._layers.rows.values() if each.owner == owner)
        return sum(sizes) + sum(each.added_bytes for each in layers)

    def upload(self, owner: str, label: str) -> Path:
        """Return the path of a team's upload.

        The client chooses the label and nothing verifies it, so it counts only within that team.
        """
        return self._uploads / f"{owner}.{hashlib.sha256(label.encode()).hexdigest()}"

    @contextlib.contextmanager
    def needing(self, upload: Path) -> Iterator[None]:
        self._needed[upload] += 1
        try:
            with contextlib.suppress(FileNotFoundError):
                os.utime(upload)
            yield
        finally:
            self._needed -= collections.Counter([upload])

    async def receive(self, upload: Path, size: int, content: AsyncIterable[bytes]) -> None:
        """Store an upload whole or not at all.

        `size` is 0 if it is unknown. The host never looks inside the upload.
        """
        _require_within_limit(size)
        # No space is held for data that has yet to arrive, since it may never come.
        self._store.space.require(size // 2**20)
        draft = self._drafts / secrets.token_hex(10)
        async with self._receiving[upload.stem]:
            with explained("store the upload"):
                try:
                    await self._write(draft, content)
                    draft.rename(upload)
                finally:
                    draft.unlink(missing_ok=True)

    async def _write(self, path: Path, content: AsyncIterable[bytes]) -> None:
        batch = bytearray()
        with open(path, "xb", opener=files.private) as file:
            async for data in content:
                batch += data
                _require_within_limit(file.tell() + len(batch))
                if len(batch) >= _BATCH_BYTES:
                    async with self._store.space.taking(len(batch) // 2**20):
                        await asyncio.to_thread(file.write, batch)
                    batch = bytearray()
            file.write(batch)
        await asyncio.to_thread(files.sync, path)

    def _list_uploads(self) -> list[tuple[Path, os.stat_result]]:
        return [(path, path.stat()) for path in self._uploads.iterdir() if path != self._drafts]


def _require_within_limit(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise InvalidRequest(f"an upload is over the limit of {MAX_UPLOAD_BYTES // 2**30} GiB")
