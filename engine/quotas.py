"""What each owner uses, and may."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from engine.builds.cache import BuildCache
from engine.catalog import BUILT_IN
from engine.errors import CheckpointUnusable, OverQuota
from engine.machine import Machine
from engine.roster import Roster
from engine.store.checkpoints import CheckpointStore
from engine.store.seals import WINDOW, window_entries
from engine.store.tables import Tables


class Limits(NamedTuple):
    sandboxes: int | None = None  # Running at once.
    disk_mib: int | None = None


class DiskUse(NamedTuple):
    """In MiB. The limit applies to the first two: the cache has one of its own."""

    saved: int
    running: int
    build_cache: int


class Quotas:
    def __init__(
        self, tables: Tables, store: CheckpointStore, roster: Roster, cache: BuildCache
    ) -> None:
        self.limits: dict[str, Limits] = {}
        self._tables, self._store, self._roster, self._cache = tables, store, roster, cache
        self._saved_bytes: dict[str, tuple[object, int]] = {}
        self._starting: collections.Counter[str] = collections.Counter()

    @contextlib.asynccontextmanager
    async def one_more_running(self, owner: str) -> AsyncIterator[None]:
        """Hold a place for a sandbox until it has its VM."""
        limit = self.limits.get(owner, Limits()).sandboxes
        if limit is not None and len(self._machines(owner)) + self._starting[owner] >= limit:
            raise OverQuota(f"this team has its maximum number of concurrent sandboxes ({limit})")
        self._starting[owner] += 1
        try:
            yield
        finally:
            self._starting[owner] -= 1

    async def require_disk(self, owner: str) -> None:
        """Comes before anything new is made. A pause is never refused, since it saves work."""
        limit = self.limits.get(owner, Limits()).disk_mib
        if limit is not None and (used := sum(await self._counted_mib(owner))) >= limit:
            raise OverQuota(
                f"this team uses {used} MiB of disk, and its limit is {limit} MiB; "
                "delete sandboxes, snapshots or templates"
            )

    async def disk_use(self, owner: str) -> DiskUse:
        return DiskUse(*await self._counted_mib(owner), _mib(await self._cache.size_of(owner)))

    def free_mib(self) -> int:
        return self._store.free_mib()

    async def _counted_mib(self, owner: str) -> tuple[int, int]:
        """Blocks that a team's checkpoints share count once, and a built-in template's never."""
        built_in = self._tables.checkpoints_of(BUILT_IN)
        own, machines = self._tables.checkpoints_of(owner) - built_in, self._machines(owner)

        def measure() -> tuple[int, int]:
            # Checkpoints never change, so the same ones need not be read for each create.
            known, saved = self._saved_bytes.get(owner, (None, 0))
            if known != (own, built_in):
                saved = len(self._windows(own) - self._windows(built_in)) * WINDOW
                self._saved_bytes[owner] = (own, built_in), saved
            return _mib(saved), _mib(sum(machine.written_bytes() for machine in machines))

        return await asyncio.to_thread(measure)

    def _machines(self, owner: str) -> list[Machine]:
        return [each.machine for each in self._roster.owned_by(owner, None, True) if each.machine]

    def _windows(self, checkpoint_ids: Iterable[str]) -> set[tuple[int, bytes]]:
        windows: set[tuple[int, bytes]] = set()
        for checkpoint_id in checkpoint_ids:
            with contextlib.suppress(CheckpointUnusable):  # As when it has just been deleted.
                for seal in self._store.manifest(checkpoint_id).files.values():
                    windows.update(window_entries(seal))
        return windows


def _mib(size: int) -> int:
    return -(-size // 2**20)
