"""Kernels, runtime drives and VMM programs, each of which is stored once, under its hash."""

import asyncio
import contextlib
import functools
import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path

from engine.cluster.archive.archive import Archive
from engine.cluster.archive.flights import Flights
from engine.cluster.archive.transfers import Transfers
from engine.store import files
from engine.store.seals import Seal, SealedFile, check_file


class Parts:
    """A node keeps one copy of each, to which its fetched checkpoints are hard-linked."""

    def __init__(self, store_root: Path, scratch: Path, archive: Archive, transfers: Transfers):
        self._own, self._fetched = store_root / "parts", store_root / "fetched-parts"
        self._fetched.mkdir(mode=0o700, exist_ok=True)
        self._scratch, self._archive, self._transfers = scratch, archive, transfers
        self._seals: dict[str, Seal] = {}  # Those of the copies here, which spare the hashing.
        self._sending, self._receiving = Flights[None](), Flights[SealedFile]()

    async def close(self) -> None:
        await self._sending.close()
        await self._receiving.close()

    async def publish(self, parts: Mapping[str, SealedFile]) -> set[str]:
        """Upload those that are not there yet, and return the hashes of all."""
        by_hash = {_hash(each.seal): each for each in parts.values()}
        for key in by_hash.keys() - await self._archive.find_parts(by_hash):
            await self._sending.join(key, functools.partial(self._send, key, by_hash[key]))
        return set(by_hash)

    async def link(self, name: str, seal: Seal, target: Path) -> Seal:
        key = _hash(seal)
        part = await self._receiving.join(key, lambda: self._obtain(key, name, seal))
        await asyncio.to_thread(files.link, part.path, target)
        return part.seal

    def prune(self) -> None:
        """Delete the copies that no checkpoint uses. No `link` may be under way."""
        for path in self._fetched.iterdir():
            if path.stat().st_nlink == 1:
                path.unlink()
                self._seals.pop(path.name, None)

    async def _send(self, key: str, part: SealedFile) -> None:
        if not await self._archive.find_parts([key]):
            upload = await self._archive.begin_upload()
            await self._transfers.send(upload, "part", part, None)
            await self._archive.add_part(key, upload)

    async def _obtain(self, key: str, name: str, seal: Seal) -> SealedFile:
        path = self._fetched / key
        found = await asyncio.to_thread(self._find, path, name, self._seals.get(key, seal))
        if not found:
            upload = (await self._archive.find_parts([key])).get(key)
            if not upload:
                raise ValueError("is missing")
            draft = SealedFile(self._scratch / secrets.token_hex(10), seal)
            try:
                found = await self._transfers.receive(upload, "part", draft, None, mode=0o555)
                draft.path.rename(path)
            finally:
                draft.path.unlink(missing_ok=True)
        self._seals[key] = found
        return SealedFile(path, found)

    def _find(self, path: Path, name: str, seal: Seal) -> Seal | None:
        """Look for the part at `path`, and then among those that this node boots VMs with."""
        with contextlib.suppress(ValueError):
            return check_file(path, seal)
        path.unlink(missing_ok=True)
        for own in self._own.glob(f"*/{name}"):
            with contextlib.suppress(ValueError):
                found = check_file(own, seal)
                files.link(own, path)
                return found
        return None


def _hash(seal: Seal) -> str:
    return hashlib.sha256(seal.size.to_bytes(8) + seal.hashes).hexdigest()
