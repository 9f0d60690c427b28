"""Tracks what each owner uses, and enforces its limits."""

import collections
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from engine.errors import OverQuota
from engine.sandboxes.index import SandboxIndex
from engine.store.checkpoints import CheckpointStore
from engine.store.ledger import Ledger
from engine.store.tables import Tables
from engine.templates.builds.cache import BuildCache
from engine.vm.machine import Machine


class Limits(NamedTuple):
    sandboxes: int | None = None  # Running at once.
    disk_mib: int | None = None


class DiskUse(NamedTuple):
    """An owner's disk in MiB. Its limit covers the first two, since the cache has its own."""

    saved: int
    running: int
    build_cache: int


class Quotas:
    def __init__(
        self, tables: Tables, store: CheckpointStore, index: SandboxIndex, cache: BuildCache
    ) -> None:
        self.limits: dict[str, Limits] = {}
        self._store, self._index, self._cache = store, index, cache
        self._ledger = Ledger(tables, store)
        self._starting: collections.Counter[str] = collections.Counter()

    @contextlib.asynccontextmanager
    async def one_more_running(self, owner: str) -> AsyncIterator[None]:
        """Hold a place for a sandbox until it has its VM."""
        limit = self.limits.get(owner, Limits()).sandboxes
        if limit is not None and len(self._index.running[owner]) + self._starting[owner] >= limit:
            raise OverQuota(f"this team has its maximum number of concurrent sandboxes ({limit})")
        self._starting[owner] += 1
        try:
            yield
        finally:
            self._starting[owner] -= 1

    async def require_disk(self, owner: str) -> None:
        """Refuse to make anything new if the owner or the host is full. A pause never asks."""
        if excess := await self.disk_excess(owner):
            raise OverQuota(f"{excess}; delete sandboxes, snapshots or templates")
        self._store.space.require(0)

    async def disk_excess(self, owner: str) -> str | None:
        """Return a sentence on the owner's use of the disk if it is at its limit, or else None."""
        limit = self.limits.get(owner, Limits()).disk_mib
        if limit is None:
            return None
        saved_mib = _mib(await self._ledger.saved_bytes(owner))
        at_most = sum(machine.writes.kept_at_most for machine in self._machines(owner))
        if saved_mib + _mib(at_most) < limit:
            return None
        used_mib = saved_mib + await self._running_mib(owner)
        if used_mib < limit:
            return None
        return f"this team uses {used_mib} MiB of disk, and its limit is {limit} MiB"

    async def disk_use(self, owner: str) -> DiskUse:
        for machine in self._machines(owner):
            machine.count_writes()
        return DiskUse(
            _mib(await self._ledger.saved_bytes(owner)),
            await self._running_mib(owner),
            _mib(await self._cache.size_of(owner)),
        )

    def free_mib(self) -> int:
        return self._store.free_mib()

    async def _running_mib(self, owner: str) -> int:
        return _mib(sum([await machine.measure_writes() for machine in self._machines(owner)]))

    def _machines(self, owner: str) -> list[Machine]:
        return [each.machine for each in self._index.running[owner] if each.machine]


def _mib(size: int) -> int:
    return -(-size // 2**20)
