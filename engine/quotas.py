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
        if limit is not None and (used := sum((await self.disk_use(owner))[:2])) >= limit:
            raise OverQuota(
                f"this team uses {used} MiB of disk, and its limit is {limit} MiB; "
                "delete sandboxes, snapshots or templates"
            )

    async def disk_use(self, owner: str) -> DiskUse:
        """Blocks that a team's checkpoints share count once, and a built-in template's never."""
        own, built_in = map(self._tables.checkpoints_of, (owner, BUILT_IN))
        machines = self._machines(owner)

        def measure() -> tuple[int, int]:
            saved = self._windows(own - built_in) - self._windows(built_in)
            return len(saved) * WINDOW, sum(machine.written_bytes() for machine in machines)

        saved, running = await asyncio.to_thread(measure)
        cached = await self._cache.size_of(owner)
        return DiskUse(*(-(-size // 2**20) for size in (saved, running, cached)))

    def free_mib(self) -> int:
        return self._store.free_mib()

    def _machines(self, owner: str) -> list[Machine]:
        return [each.machine for each in self._roster.owned_by(owner, None, True) if each.machine]

    def _windows(self, checkpoint_ids: Iterable[str]) -> set[tuple[int, bytes]]:
        windows: set[tuple[int, bytes]] = set()
        for checkpoint_id in checkpoint_ids:
            with contextlib.suppress(CheckpointUnusable):  # As when it has just been deleted.
                for seal in self._store.manifest(checkpoint_id).files.values():
                    windows.update(window_entries(seal))
        return windows
