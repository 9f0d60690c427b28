"""A node's checkpoints. The archive has the durable copies, and the local ones are a cache."""

import asyncio
import collections
import contextlib
import functools
import logging
import secrets
import shutil
import time
from collections.abc import Collection

from engine.cluster.archive.archive import Archive, Row, Swept
from engine.cluster.archive.fetching import FetchingStore
from engine.cluster.archive.flights import Flights
from engine.cluster.archive.objects import BATCH
from engine.errors import CheckpointUnusable, StoreFull, Unavailable, explained
from engine.host.volume import Volume
from engine.store.manifest import Checkpoint
from engine.store.seals import SealedFile
from engine.store.space import Space

_MAX_DEPTH = 4
_TRIES = 3
_log = logging.getLogger(__name__)


class SharedStore(FetchingStore):
    """`platform` is this node's key. Memory resumes only where it is the same."""

    def __init__(
        self, volume: Volume, key: bytes, space: Space | None, archive: Archive, platform: str
    ) -> None:
        super().__init__(volume, key, space, archive, platform)
        self._uploads = Flights[None]()
        self._loading: collections.Counter[str] = collections.Counter()
        self._loaded_at: dict[str, float] = {}

    async def close(self) -> None:
        """Abandon the transfers that are under way."""
        await self._uploads.close()
        await self._fetches.close()
        await self._parts.close()

    async def archived(self, ids: Collection[str]) -> set[str]:
        return await self._archive.archived(ids)

    async def bases_in_use(self, ids: Collection[str]) -> set[str]:
        """Return those from which an archived checkpoint is a difference."""
        return await self._archive.bases_in_use(ids)

    async def load(self, checkpoint_id: str, owner: str, *, disk_only: bool = False) -> Checkpoint:
        """Return a sound local copy, which is fetched if there is none."""
        # A pin would have the collector ask the database about a template after each create.
        self._loading[checkpoint_id] += 1
        try:
            try:
                found = await super().load(checkpoint_id, owner, disk_only=disk_only)
            except CheckpointUnusable:
                await self._obtain(checkpoint_id, disk_only=disk_only)
                found = await super().load(checkpoint_id, owner, disk_only=disk_only)
        finally:
            self._loading -= collections.Counter([checkpoint_id])
        for each in filter(None, [found.manifest.base, checkpoint_id]):
            self._loaded_at[each] = time.time()
        return found

    async def publish(self, *checkpoint_ids: str) -> None:
        """Upload those that are not archived. An upload goes on if its caller is cancelled."""
        with self.pinned(*checkpoint_ids):
            there = await self._archive.renew(checkpoint_ids)
            for each in checkpoint_ids:
                if each not in there:
                    await self._uploads.join(each, functools.partial(self._publish, each))

    async def delete(self, checkpoint_ids: Collection[str]) -> None:
        """Delete local copies, even pinned ones, but none that comes into use during the call."""
        idle = {each for each in checkpoint_ids if not self._is_in_use(each)}
        for each in checkpoint_ids:
            if each in idle and self._is_in_use(each):
                self.released.add(each)
            else:
                self._loaded_at.pop(each, None)
                doomed = self._scratch / secrets.token_hex(10)
                try:  # At once, so that a load finds all of it or none.
                    (self._root / each).rename(doomed)
                except OSError:  # It is gone already, or the disk is too full for a rename.
                    doomed = self._root / each
                await asyncio.to_thread(shutil.rmtree, doomed, ignore_errors=True)
        if checkpoint_ids and not self._fetching:
            self._parts.prune()

    async def evict(self, keep: Collection[str], wanted_mib: int, idle_s: float = 30) -> None:
        """Delete archived local copies, least recently loaded first, until `wanted_mib` is free.

        One that was loaded within `idle_s` stays, since its caller may not have cloned it yet.
        """
        if self.free_mib() >= wanted_mib:
            return
        ids = await asyncio.to_thread(self._oldest_first)
        for start in range(0, len(ids), BATCH):
            batch = [each for each in ids[start : start + BATCH] if each not in keep]
            archived = await self._archive.archived(batch)
            for each in batch:
                if self.free_mib() >= wanted_mib:
                    return
                is_recent = self._loaded_at.get(each, 0) > time.time() - idle_s
                if each in archived and not is_recent and not self._is_in_use(each):
                    await self.delete([each])

    def _is_in_use(self, checkpoint_id: str) -> bool:
        return self.is_pinned(checkpoint_id) or checkpoint_id in self._loading

    def _oldest_first(self) -> list[str]:
        def used_at(checkpoint_id: str) -> float:
            with contextlib.suppress(FileNotFoundError):
                directory = self._root / checkpoint_id
                return self._loaded_at.get(checkpoint_id) or directory.stat().st_mtime
            return 0

        return sorted(self.each_id(), key=used_at)

    async def _publish(self, checkpoint_id: str) -> None:
        with self.pinned(checkpoint_id), explained(f"upload checkpoint {checkpoint_id}"):
            for _ in range(_TRIES):
                if await self._archive.find(checkpoint_id):
                    return
                checkpoint = await self._obtain(checkpoint_id, disk_only=False)
                base = checkpoint.manifest.base
                with contextlib.suppress(Swept), self.pinned(*filter(None, [base])):
                    await self._upload(checkpoint)
                    return
        raise Unavailable(f"checkpoint {checkpoint_id} was swept away while it was being uploaded")

    async def _upload(self, checkpoint: Checkpoint) -> None:
        base, base_files = await self._choose_base(checkpoint)
        parts, name = checkpoint.parts(), "kernel, runtime or VMM"
        try:
            part_hashes = await self._parts.publish(parts)
            upload = await self._archive.begin_upload()
            for name in checkpoint.manifest.files.keys() - parts.keys():
                file = checkpoint.file(name)
                await self._transfers.send(upload, name, file, base_files.get(name))
        except ValueError as error:
            raise CheckpointUnusable(
                f"checkpoint {checkpoint.id} cannot be uploaded: its {name} file {error}"
            ) from None
        await self._transfers.send_manifest(upload, self._encode(checkpoint.manifest))
        platform = self._platform if checkpoint.has_memory else ""
        base_id, depth = (base.id, base.depth + 1) if base else (None, 0)
        await self._archive.add(Row(checkpoint.id, base_id, platform, depth, upload), part_hashes)

    async def _choose_base(
        self, checkpoint: Checkpoint
    ) -> tuple[Row | None, dict[str, SealedFile]]:
        """Return the base, once it is both archived and local, or else nothing."""
        manifest = checkpoint.manifest
        if not manifest.base:
            return None, {}
        # A booted template leaves room for its sandboxes' pauses to be differences.
        deepest = _MAX_DEPTH - 1 if manifest.template else _MAX_DEPTH
        try:
            if (self._root / manifest.base).exists():
                await self.publish(manifest.base)
            base = await self._archive.find(manifest.base)
            if base and base.depth < deepest:
                return base, await self._base_files(base, memory=checkpoint.has_memory)
        except (CheckpointUnusable, StoreFull) as error:
            _log.warning("Checkpoint %s is uploaded whole: %s", checkpoint.id, error)
        return None, {}
