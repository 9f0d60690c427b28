"""The half of a node's store that brings checkpoints from the archive."""

import asyncio
import contextlib
import secrets
import shutil
import threading
import weakref
from pathlib import Path

import msgspec

from engine.cluster.archive.archive import Archive, Row
from engine.cluster.archive.flights import Flights
from engine.cluster.archive.parts import Parts
from engine.cluster.archive.transfers import Transfers
from engine.errors import CheckpointUnusable, Unavailable, WrongPlatform, explained
from engine.host.volume import Volume
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import DISK, MANIFEST, MEMORY, Checkpoint, Manifest
from engine.store.seals import Seal, SealedFile, check_file
from engine.store.space import Space


class FetchingStore(CheckpointStore):
    """A checkpoint that was fetched for its disk has no other file, until its memory is wanted."""

    def __init__(
        self, volume: Volume, key: bytes, space: Space | None, archive: Archive, platform: str
    ) -> None:
        super().__init__(volume, key, space)
        self._archive, self._platform = archive, platform
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._scratch = volume.root / "transfers"  # What is half fetched or half deleted.
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        self._transfers = Transfers(archive, self.space)
        self._parts = Parts(volume.root, self._scratch, archive, self._transfers)
        self._fetches = Flights[Checkpoint]()
        self._fetching = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def manifest(self, checkpoint_id: str) -> Manifest:
        """This call blocks on the event loop, so only another thread may make it."""
        try:
            return super().manifest(checkpoint_id)
        except CheckpointUnusable:
            assert threading.current_thread() is not self._loop_thread, "this would never return"
            reading = self._archived_manifest(checkpoint_id)
            if found := asyncio.run_coroutine_threadsafe(reading, self._loop).result():
                return found
            raise

    async def _archived_manifest(self, checkpoint_id: str) -> Manifest | None:
        row = await self._archive.find(checkpoint_id)
        return await self._receive_manifest(row) if row else None

    async def _obtain(self, checkpoint_id: str, *, disk_only: bool) -> Checkpoint:
        """Return a sound local copy, whoever owns it."""
        try:
            return await asyncio.to_thread(self._load, checkpoint_id, None, disk_only)
        except ValueError as error:
            damage = f"checkpoint {checkpoint_id} cannot be used: {error}"
        return await self._fetches.join(
            (checkpoint_id, disk_only), lambda: self._fetch(checkpoint_id, disk_only, damage)
        )

    async def _fetch(self, checkpoint_id: str, disk_only: bool, damage: str) -> Checkpoint:
        with self.pinned(checkpoint_id), explained(f"fetch checkpoint {checkpoint_id}"):
            row = await self._archive.find(checkpoint_id)
            if not row and (self._root / checkpoint_id).exists():
                raise CheckpointUnusable(damage)
            if not row:
                raise Unavailable(
                    f"the node that saved checkpoint {checkpoint_id} has not uploaded it yet"
                )
            if not disk_only and row.platform not in ("", self._platform):
                raise WrongPlatform(
                    f"the memory of checkpoint {checkpoint_id} was saved on another kind of host "
                    f"({row.platform}, not {self._platform}); its disk can still be booted",
                    row.platform,
                )
            async with self._fetching.setdefault(checkpoint_id, asyncio.Lock()):
                draft = self._scratch / secrets.token_hex(10)
                draft.mkdir(mode=0o700)
                try:
                    return await self._complete(row, disk_only, draft)
                finally:
                    await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)

    async def _complete(self, row: Row, disk_only: bool, draft: Path) -> Checkpoint:
        """Download into `draft` the files that are missing or damaged, and put them in place."""
        manifest = await self._receive_manifest(row)
        sound = await asyncio.to_thread(self._sound_files, manifest)
        copy = Checkpoint(draft, manifest)
        parts, base_row = copy.parts(), await self._archive.find(row.base) if row.base else None
        with self.pinned(*filter(None, [row.base])):
            bases = await self._base_files(base_row, memory=bool(row.platform) and not disk_only)
            for name in sorted(({DISK} if disk_only else manifest.files.keys()) - sound.keys()):
                file = copy.file(name)
                try:
                    if name in parts:
                        sound[name] = await self._parts.link(name, file.seal, file.path)
                    else:
                        base = bases.get(name)
                        sound[name] = await self._transfers.receive(row.upload, name, file, base)
                except ValueError as error:
                    advice = "" if name == DISK else "; its disk can still be booted"
                    raise _unusable(row, f"its {name} file {error}{advice}") from None
        manifest = msgspec.structs.replace(manifest, files=manifest.files | sound)
        await asyncio.to_thread(self._install, draft, manifest)
        return Checkpoint(self._root / row.id, manifest)

    async def _base_files(self, base: Row | None, *, memory: bool) -> dict[str, SealedFile]:
        """Return the files that differences are taken from. The caller has pinned `base`.

        Another platform's memory is never one, so no node holds memory that it cannot resume.
        """
        if not base:
            return {}
        memory = memory and base.platform == self._platform
        found = await self._obtain(base.id, disk_only=not memory)
        return {name: found.file(name) for name in ([DISK, MEMORY] if memory else [DISK])}

    async def _receive_manifest(self, row: Row) -> Manifest:
        try:
            signed = await self._transfers.receive_manifest(row.upload)
            manifest = self._decode(signed)
        except ValueError as error:
            raise _unusable(row, str(error)) from None
        if manifest.id != row.id:
            raise _unusable(row, "its manifest belongs to another checkpoint")
        return manifest

    def _sound_files(self, manifest: Manifest) -> dict[str, Seal]:
        directory, sound = self._root / manifest.id, {}
        with contextlib.suppress(ValueError):
            local = self._read_manifest(directory / MANIFEST)
            if local.id == manifest.id:  # Its seals know the inodes, which spares the hashing.
                manifest = local
        for name, seal in manifest.files.items():
            with contextlib.suppress(ValueError):
                sound[name] = check_file(directory / name, seal)
        return sound

    def _install(self, draft: Path, manifest: Manifest) -> None:
        directory = self._root / manifest.id
        if directory.exists():  # Each file is whole, so a crash among these harms nothing.
            for path in list(draft.iterdir()):
                path.rename(directory / path.name)
            self._write_manifest(manifest)
        else:
            files.write_durably(draft / MANIFEST, self._encode(manifest))
            draft.rename(directory)
            files.sync(self._root)


def _unusable(row: Row, why: str) -> CheckpointUnusable:
    return CheckpointUnusable(f"checkpoint {row.id} cannot be used: in the object store, {why}")
