"""Answers questions about the history. An answer includes all that happened before the question."""

import asyncio
import weakref
from collections.abc import Callable, Mapping
from sqlite3 import Connection
from typing import Any, TypeVar

from engine.history import metering, reading
from engine.history.database import HistoryDatabase
from engine.history.entries import EntryKind
from engine.history.events import EventQuery, SandboxHistory
from engine.history.metering import Activity, Period, PeriodUse, Totals
from engine.history.recorder import Recorder
from engine.records import EventRecord
from engine.store.repository import Place

FOLLOWED_AT_ONCE = 32
_T = TypeVar("_T")


class History:
    def __init__(self, database: HistoryDatabase, recorder: Recorder) -> None:
        self._database, self.recorder = database, recorder
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def of(self, owner: str, sandbox_id: str) -> SandboxHistory | None:
        return await self._read(owner, lambda db: reading.history(db, owner, sandbox_id))

    async def ended(
        self, owner: str, metadata: Mapping[str, str], after: Place | None, limit: int
    ) -> list[SandboxHistory]:
        return await self._read(owner, lambda db: reading.ended(db, owner, metadata, after, limit))

    async def events(self, owner: str, query: EventQuery, limit: int) -> list[EventRecord]:
        return await self._read(owner, lambda db: reading.events(db, owner, query, limit))

    async def next_events(self, owner: str, after: int) -> list[EventRecord]:
        """Wait until the owner has events with numbers above `after`, and return the first few."""
        query = EventQuery(ascending=True, after_number=after)
        while True:
            arrival = self.recorder.arrival(owner)
            async with self._turn(owner):
                found = await self._database.read(reading.events, owner, query, FOLLOWED_AT_ONCE)
            if found:
                return found
            await arrival.wait()

    async def entries(
        self, owner: str, sandbox_id: str, kind: EntryKind
    ) -> tuple[list[Any], bool] | None:
        """Return the entries and whether any were dropped, or None for an unknown sandbox."""
        async with self._turn(owner):
            await self.recorder.settle((sandbox_id, kind))
            found = await self._database.read(reading.entries, owner, sandbox_id, kind)
        return found and (found[0] + self.recorder.unwritten(sandbox_id, kind), found[1])

    async def activity(self, owner: str, start: int, steps: int, step_s: int) -> list[Activity]:
        return await self._read(
            owner, lambda db: metering.activity(db, owner, start, steps, step_s)
        )

    async def usage(self, since: int, until: int, period: Period) -> list[PeriodUse]:
        await self.recorder.flush(counting=True)
        return await self._read("", lambda db: metering.use_by_period(db, since, until, period))

    async def totals(self, owners: list[str]) -> dict[str, Totals]:
        return await self._read("", lambda db: metering.totals(db, owners))

    async def _read(self, owner: str, work: Callable[[Connection], _T]) -> _T:
        async with self._turn(owner):
            await self.recorder.settle()
            return await self._database.read(work)

    def _turn(self, owner: str) -> asyncio.Lock:
        """Each owner reads one thing at a time, so that none can hold up the others."""
        return self._turns.setdefault(owner, asyncio.Lock())
