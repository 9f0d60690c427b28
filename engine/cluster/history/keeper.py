"""Brings the history up to date. Any process may, and they take turns under its lock."""

import functools
from collections.abc import Awaitable, Callable

from engine.cluster.history import chunks, metering, trimming, writing
from engine.cluster.history.tables import changing
from engine.cluster.postgres import Connection, Postgres
from engine.config import HistoryConfig
from engine.util.coalescing import Coalesced
from engine.util.tasks import Tasks

_HORIZONS = "SELECT (SELECT max(number) FROM events), (SELECT max(number) FROM history_batches)"


class Keeper:
    def __init__(self, database: Postgres, config: HistoryConfig, tasks: Tasks) -> None:
        self._database, self._config = database, config
        self._rounds = Coalesced(self._settle, tasks)

    async def settle(self) -> None:
        """Move all that was committed before the call. Callers that wait together share a round."""
        await self._rounds()

    async def count(self) -> None:
        """Count usage up to the time of the call."""
        now = await self._database.value(f"SELECT {writing.NOW}")
        await self.settle()
        async with changing(self._database) as db:
            if self._config.days > 0:
                await metering.count_until(db, now)
            else:  # While no history is kept, the end of a run would go unnoticed.
                await metering.forget_runs(db)

    async def trim(self) -> None:
        if self._config.days > 0:
            now = await self._database.value(f"SELECT {writing.NOW}")
            await self.repeat(lambda db: trimming.expire(db, now, self._config.days * 86400))
        await self.repeat(lambda db: trimming.make_room(db, self._config.size_mib * 2**20))

    async def repeat(self, step: Callable[[Connection], Awaitable[bool]]) -> None:
        """Run each step as a transaction of its own, which lets others in between."""
        more = True
        while more:
            async with changing(self._database) as db:
                more = await step(db)

    async def _settle(self) -> None:
        # A sandbox's first event is committed before any batch with its entries is numbered, so it
        # is within the one horizon if such a batch is within the other.
        [(events, batches)] = await self._database.rows(_HORIZONS)
        if events:
            await self.repeat(functools.partial(writing.move_events, horizon=events))
        if batches:
            await self.repeat(functools.partial(chunks.move_batches, horizon=batches))
