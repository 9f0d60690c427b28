"""VMs restored ahead of time, and frozen until a sandbox is made of each. None is ever reused."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Collection

from engine.egress.supervisor import Tenancy
from engine.errors import EngineError, HostFull, StoreFull
from engine.guest import handshake, scripts
from engine.guest.client import within
from engine.host import hardware
from engine.records import Environment
from engine.store.manifest import Checkpoint
from engine.util.tasks import Tasks
from engine.vm.machine import Machine
from engine.vm.machines import Machines
from envd import wire

MAX_STOCKS = 8
KEPT_S = 900
SHRINK_S = 60
_CPUS_PER_START, _CPUS_PER_REFILL = 4, 8
_HEAD_START_S = 0.1  # A new sandbox has the CPU for this long before the pool is refilled.
_CHECK_S = 5
_RETRY_S = 60
_WARM_UP_TIMEOUT_S = 60
_log = logging.getLogger(__name__)


class _Stock:
    def __init__(self, checkpoint: Checkpoint, environment: Environment, wanted: int) -> None:
        self.checkpoint, self.environment = checkpoint, environment
        self.ready: collections.deque[Machine] = collections.deque()
        self.kept_until = self.retry_at = 0.0
        self.wanted, self.coming = wanted, 0
        self.unused = 0  # The fewest VMs that were ready since `reviewed_at`.
        self.reviewed_at = time.monotonic()


class Pool:
    """A stock grows by one for each create that finds it empty, up to `max_size`.

    Each minute it loses half of the VMs that nobody needed, down to `size`.
    """

    def __init__(self, machines: Machines, tasks: Tasks, size: int, max_size: int = 0) -> None:
        self._machines, self._tasks, self._size = machines, tasks, size
        self._max_size, self._refills = max(size, max_size), set[asyncio.Task[None]]()
        self._stocks: dict[str, _Stock] = {}
        self._changed = asyncio.Event()
        self._closed = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        refilling = self._tasks.keep(self._keep_filled)
        try:
            yield
        finally:
            self._closed = True
            self._changed.set()
            self._machines.dismiss_spares()
            await refilling
            await asyncio.gather(*self._refills, return_exceptions=True)
            self.retain(())

    def stock(
        self, checkpoint: Checkpoint, environment: Environment, kept_s: float = KEPT_S
    ) -> None:
        """Keep VMs of a template's checkpoint ready for the next `kept_s` seconds."""
        if not self._size or self._closed:
            return
        stock = self._stocks.setdefault(checkpoint.id, _Stock(checkpoint, environment, self._size))
        stock.kept_until = max(stock.kept_until, time.monotonic() + kept_s)
        if len(self._stocks) > MAX_STOCKS:
            self._drop(min(self._stocks.values(), key=lambda each: each.kept_until))
        self._changed.set()

    def retain(self, checkpoint_ids: Collection[str]) -> None:
        for stock in [each for key, each in self._stocks.items() if key not in checkpoint_ids]:
            self._drop(stock)

    def discard(self, checkpoint_ids: Collection[str]) -> None:
        """Stop keeping VMs of these checkpoints."""
        self.retain(self._stocks.keys() - checkpoint_ids)

    def stocked(self) -> set[str]:
        return set(self._stocks)

    def count(self, checkpoint_ids: Collection[str]) -> int:
        stocks = (self._stocks[key] for key in checkpoint_ids if key in self._stocks)
        return sum(not machine.guest.ended for stock in stocks for machine in stock.ready)

    async def take(
        self, source: Checkpoint, identity: wire.Identity, tenancy: Tenancy
    ) -> Machine | None:
        """Return a VM as `Machines.start` would, if one is ready."""
        stock = self._stocks.get(source.id)
        while stock and stock.ready:
            machine = stock.ready.popleft()
            stock.unused = min(stock.unused, len(stock.ready))
            if await self._machines.enlist(machine, identity, tenancy):
                return machine
        if stock:
            stock.wanted, stock.unused = min(stock.wanted + 1, self._max_size), 0
        return None

    async def _keep_filled(self) -> None:
        cpus = hardware.cpu_count()
        while not self._closed:
            self._changed.clear()
            self._sweep()
            now = time.monotonic()
            short = [
                each
                for each in self._stocks.values()
                if len(each.ready) + each.coming < each.wanted and each.retry_at <= now
            ]
            if self._machines.starts >= max(1, cpus // _CPUS_PER_START):
                await asyncio.sleep(_HEAD_START_S)
            elif len(self._refills) >= max(1, cpus // _CPUS_PER_REFILL):
                await asyncio.wait(self._refills, return_when=asyncio.FIRST_COMPLETED)
            elif short:
                self._refill(min(short, key=lambda it: (len(it.ready) + it.coming, -it.kept_until)))
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_S):
                        await self._changed.wait()
                    await asyncio.sleep(_HEAD_START_S)

    def _sweep(self) -> None:
        for stock in list(self._stocks.values()):
            if stock.kept_until < time.monotonic():
                self._drop(stock)
            for machine in [each for each in stock.ready if each.guest.ended]:
                stock.ready.remove(machine)
                self._tasks.spawn(self._machines.destroy(machine))
            if time.monotonic() - stock.reviewed_at >= SHRINK_S:
                self._shrink(stock)

    def _shrink(self, stock: _Stock) -> None:
        stock.wanted = max(self._size, stock.wanted - math.ceil(stock.unused / 2))
        while len(stock.ready) > stock.wanted:
            self._tasks.spawn(self._machines.destroy(stock.ready.pop()))
        stock.unused, stock.reviewed_at = len(stock.ready), time.monotonic()

    def _refill(self, stock: _Stock) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            stock.coming -= 1
            self._refills.discard(task)
            self._changed.set()

        stock.coming += 1
        self._refills.add(task := self._tasks.spawn(self._add_to(stock)))
        task.add_done_callback(on_end)

    async def _add_to(self, stock: _Stock) -> None:
        machine, environment = None, stock.environment
        if self._closed:
            return
        try:
            # A throwaway key warms up the code that will install the sandbox's own key.
            identity = handshake.identity(environment, key_seed=os.urandom(32))
            machine = await self._machines.start(stock.checkpoint, identity, None, spare=True)
            # This loads the pages that a first command needs. An emulator also translates them.
            async with within(_WARM_UP_TIMEOUT_S):
                await scripts.run(machine.guest, ":", scripts.Transcript(), user=environment.user)
            await machine.park()
            if self._stocks.get(stock.checkpoint.id) is stock:
                stock.ready.append(machine)
                return
        except (HostFull, StoreFull):
            stock.retry_at = time.monotonic() + _CHECK_S
        except Exception as error:
            stock.retry_at = time.monotonic() + _RETRY_S
            if not isinstance(error, EngineError):
                _log.exception("A VM for the warm pool failed unexpectedly")
            elif not self._closed:
                _log.info("A VM for the warm pool was given up: %r", str(error)[:500])
        if machine:
            await self._machines.destroy(machine)

    def _drop(self, stock: _Stock) -> None:
        del self._stocks[stock.checkpoint.id]
        while stock.ready:
            self._tasks.spawn(self._machines.destroy(stock.ready.pop()))
