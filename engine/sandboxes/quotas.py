"""Tracks what each owner uses, and enforces its limits."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from engine.errors import InvalidRequest, OverQuota, OwnerSuspended
from engine.records import Shape
from engine.sandboxes.index import SandboxIndex
from engine.store.checkpoints import CheckpointStore
from engine.store.ledger import Ledger
from engine.store.tables import Tables
from engine.templates.builds.cache import BuildCache
from engine.vm.machine import Machine

NO_SIZE = Shape(0, 0)


class Limits(NamedTuple):
    sandboxes: int | None = None  # Running at once.
    disk_mib: int | None = None
    memory_mib: int | None = None  # Of all running sandboxes together, as are the vCPUs.
    vcpus: int | None = None
    timeout_s: int | None = None
    suspended: bool = False

    @property
    def caps_running(self) -> bool:
        return any(each is not None for each in (self.sandboxes, self.memory_mib, self.vcpus))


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
        self.written_elsewhere_mib: dict[str, int] = {}  # By running sandboxes on other nodes.
        self._store, self._index, self._cache = store, index, cache
        self._ledger = Ledger(tables, store)
        self._starting = collections.defaultdict[str, dict[object, Shape]](dict)
        self._started = asyncio.Event()

    @contextlib.asynccontextmanager
    async def one_more_running(
        self, owner: str, shape: Shape = NO_SIZE, sandbox_id: str | None = None
    ) -> AsyncIterator[None]:
        """Hold a place for a sandbox until it has its VM. One that runs already counts once."""
        self.require_active(owner)
        starting, key = self._starting[owner], sandbox_id or object()
        limits = self.limits.get(owner, Limits())
        if limits.caps_running:
            running: dict[object, Shape] = {
                each.id: each.record.shape for each in self._index.running[owner]
            }
            others = running | starting
            old = others.pop(key, None)
            used = Shape(
                sum(each.vcpus for each in others.values()),
                sum(each.memory_mib for each in others.values()),
            )
            require_room(limits, len(others), used, old, shape)
        starting[key] = shape
        try:
            yield
        finally:
            del starting[key]
            self._started.set()
            self._started.clear()

    async def await_starts(self, owner: str) -> None:
        """Return once none of the owner's sandboxes is starting."""
        while self._starting[owner]:
            await self._started.wait()

    @property
    def is_starting(self) -> bool:
        return any(self._starting.values())

    def is_suspended(self, owner: str) -> bool:
        return self.limits.get(owner, Limits()).suspended

    def require_active(self, owner: str) -> None:
        if self.is_suspended(owner):
            raise OwnerSuspended("this team is suspended; ask the server's operator")

    def capped_timeout(self, owner: str, timeout_s: float) -> float:
        limit = self.limits.get(owner, Limits()).timeout_s
        return timeout_s if limit is None else min(timeout_s, limit)

    def require_timeout(self, owner: str, timeout_s: float) -> None:
        if (limit := self.capped_timeout(owner, timeout_s)) < timeout_s:
            raise InvalidRequest(
                f"a timeout of {timeout_s:.0f} s is over this team's limit of {limit} s"
            )

    async def require_disk(self, owner: str) -> None:
        """Refuse to make anything new if the owner or the host is full. A pause never asks."""
        self.require_active(owner)
        if excess := await self.disk_excess(owner):
            raise OverQuota(f"{excess}; delete sandboxes, snapshots or templates")
        self._store.space.require(0)

    async def disk_excess(self, owner: str) -> str | None:
        """Return a sentence on the owner's use of the disk if it is at its limit, or else None."""
        limit = self.limits.get(owner, Limits()).disk_mib
        if limit is None:
            return None
        saved_mib = _mib(await self._ledger.saved_bytes(owner))
        saved_mib += self.written_elsewhere_mib.get(owner, 0)
        at_most = sum(machine.writes.kept_at_most for machine in self._machines(owner))
        if saved_mib + _mib(at_most) < limit:
            return None
        used_mib = saved_mib + await self.running_mib(owner)
        if used_mib < limit:
            return None
        return f"this team uses {used_mib} MiB of disk, and its limit is {limit} MiB"

    async def disk_use(self, owner: str) -> DiskUse:
        for machine in self._machines(owner):
            machine.count_writes()
        return DiskUse(
            _mib(await self._ledger.saved_bytes(owner)),
            await self.running_mib(owner),
            _mib(await self._cache.size_of(owner)),
        )

    def free_mib(self) -> int:
        return self._store.free_mib()

    async def running_mib(self, owner: str) -> int:
        return _mib(sum([await machine.measure_writes() for machine in self._machines(owner)]))

    def _machines(self, owner: str) -> list[Machine]:
        return [each.machine for each in self._index.running[owner] if each.machine]


def require_room(limits: Limits, others: int, used: Shape, old: Shape | None, new: Shape) -> None:
    """Refuse a shape beside `others` sandboxes that have `used` together.

    One that replaces a shape no smaller is never refused.
    """
    if old is None and limits.sandboxes is not None and others >= limits.sandboxes:
        raise OverQuota(
            f"this team has its maximum number of concurrent sandboxes ({limits.sandboxes})"
        )
    for name, unit in (("memory_mib", "MiB of memory"), ("vcpus", "vCPUs")):
        limit, had = getattr(limits, name), getattr(old or NO_SIZE, name)
        total, more = getattr(used, name) + had, getattr(new, name) - had
        if limit is not None and more > 0 and total + more > limit:
            raise OverQuota(
                f"this team's running sandboxes have {total} {unit}, and {more} more would be over "
                f"its limit of {limit}"
            )


def _mib(size: int) -> int:
    return -(-size // 2**20)
