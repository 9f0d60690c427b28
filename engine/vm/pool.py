"""VMs restored ahead of time, and frozen until a sandbox is made of each. None is ever reused."""

import asyncio
import collections
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Collection

from engine.egress.supervisor import Tenancy
from engine.errors import EngineError, HostFull, StoreFull
from engine.guest import handshake, scripts
from engine.guest.client import within
from engine.records import Environment
from engine.store.manifest import Checkpoint
from engine.util.tasks import Tasks
from engine.vm.machine import Machine
from engine.vm.machines import Machines
from envd import wire

MAX_STOCKS = 8
KEPT_S = 900
_HEAD_START_S = 0.1  # A new sandbox has the CPU for this long before the pool is refilled.
_CHECK_S = 5
_RETRY_S = 60
_WARM_UP_TIMEOUT_S = 60
_log = logging.getLogger(__name__)


class _Stock:
    def __init__(self, checkpoint: Checkpoint, environment: Environment) -> None:
        self.checkpoint, self.environment = checkpoint, environment
        self.ready: collections.deque[Machine] = collections.deque()
        self.kept_until = self.retry_at = 0.0


class Pool:
    def __init__(self, machines: Machines, tasks: Tasks, size: int) -> None:
        self._machines, self._tasks, self._size = machines, tasks, size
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
            self.retain(())

    def stock(
        self, checkpoint: Checkpoint, environment: Environment, kept_s: float = KEPT_S
    ) -> None:
        """Keep VMs of a template's checkpoint ready for the next `kept_s` seconds."""
        if not self._size or self._closed:
            return
        stock = self._stocks.setdefault(checkpoint.id, _Stock(checkpoint, environment))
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
            if await self._machines.enlist(machine, identity, tenancy):
                return machine
        return None

    async def _keep_filled(self) -> None:
        while not self._closed:
            self._changed.clear()
            self._sweep()
            now = time.monotonic()
            short = [
                each
                for each in self._stocks.values()
                if len(each.ready) < self._size and each.retry_at <= now
            ]
            if self._machines.is_starting:
                await asyncio.sleep(_HEAD_START_S)
            elif short:
                await self._add_to(min(short, key=lambda each: (len(each.ready), -each.kept_until)))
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

    async def _add_to(self, stock: _Stock) -> None:
        machine, environment = None, stock.environment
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
        except EngineError as error:
            stock.retry_at = time.monotonic() + _RETRY_S
            if not self._closed:
                _log.info("A VM for the warm pool was given up: %r", str(error)[:500])
        if machine:
            await self._machines.destroy(machine)

    def _drop(self, stock: _Stock) -> None:
        del self._stocks[stock.checkpoint.id]
        while stock.ready:
            self._tasks.spawn(self._machines.destroy(stock.ready.pop()))
