"""Moves files to and from the object store, a few segments at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from engine.cluster.archive.archive import Archive
from engine.cluster.archive.difference import MOST_SEGMENT_BYTES, Difference, compress, decompress
from engine.cluster.archive.objects import outage
from engine.store.seals import Seal, SealedFile
from engine.store.space import Space

_SEGMENTS_AT_ONCE = 8  # In each direction, so that a resume never waits behind uploads.
_MOST_MANIFEST_BYTES = 128 * 2**20  # Enough for a terabyte of data.
_T = TypeVar("_T")


class Transfers:
    """A call raises ValueError if a file or an object is not as it was sealed."""

    def __init__(self, archive: Archive, space: Space) -> None:
        self._archive, self._space = archive, space
        self._sending = asyncio.Semaphore(_SEGMENTS_AT_ONCE)
        self._receiving = asyncio.Semaphore(_SEGMENTS_AT_ONCE)
        # The loop's own threads stay free for starting and saving VMs.
        self._threads = ThreadPoolExecutor(_SEGMENTS_AT_ONCE, "transfers")

    async def send_manifest(self, upload: str, signed: bytes) -> None:
        await self._archive.put(upload, "manifest", await self._run(compress, signed))

    async def receive_manifest(self, upload: str) -> bytes:
        try:
            packed = await self._archive.get(upload, "manifest", _MOST_MANIFEST_BYTES)
            return await self._run(decompress, packed, _MOST_MANIFEST_BYTES)
        except ValueError as error:
            raise ValueError(f"its manifest {error}") from None

    async def send(self, upload: str, name: str, file: SealedFile, base: SealedFile | None) -> None:
        difference = await self._run(Difference, file.seal, base)

        async def send_one(segment: int) -> None:
            packed = await self._run(difference.pack, file.path, segment)
            await self._archive.put(upload, f"{name}.{segment}", packed)

        await self._each(difference.segments, send_one, self._sending)

    async def receive(
        self, upload: str, name: str, file: SealedFile, base: SealedFile | None, mode: int = 0o444
    ) -> Seal:
        """Make `file`, and return the seal of this copy."""
        difference = await self._run(Difference, file.seal, base)

        async def receive_one(segment: int) -> None:
            packed = await self._archive.get(upload, f"{name}.{segment}", MOST_SEGMENT_BYTES)
            await self._run(difference.unpack, file.path, segment, packed)

        async with self._space.taking(difference.mib):
            await self._run(difference.prepare, file.path)
            await self._each(difference.segments, receive_one, self._receiving)
            return await self._run(difference.finish, file.path, mode)

    async def _each(
        self, count: int, move: Callable[[int], Awaitable[None]], slots: asyncio.Semaphore
    ) -> None:
        segments, objects = iter(range(count)), self._archive.objects
        silences = objects.silences

        async def work() -> None:
            for segment in segments:
                async with slots:
                    if objects.silences != silences:  # Or each in the queue would wait in turn.
                        raise outage("it does not answer")
                    await move(segment)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(count, _SEGMENTS_AT_ONCE // 2)):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run(self, call: Callable[..., _T], *arguments: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *arguments)
