"""Answers questions about a cluster's history, and keeps it up to date."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from engine.cluster.history import importing, reading
from engine.cluster.history.keeper import Keeper
from engine.cluster.history.recorder import SharedRecorder
from engine.cluster.history.tables import MIGRATIONS
from engine.cluster.postgres import Postgres
from engine.config import HistoryConfig
from engine.errors import StoreFull
from engine.history.backlog import Attempts
from engine.history.entries import EntryKind
from engine.history.events import EventQuery, SandboxHistory
from engine.history.metering import Activity, Period, PeriodUse, Totals
from engine.history.service import FOLLOWED_AT_ONCE
from engine.records import EventRecord
from engine.store.repository import Place, Repository
from engine.util.tasks import Tasks

_BATCH_S, _UPKEEP_S = 1, 10
_READERS = 3  # The other connections are left for the rest of the process.


class SharedHistory:
    def __init__(
        self, database: Postgres, repository: Repository, config: HistoryConfig, tasks: Tasks
    ) -> None:
        self._database, self._keeper = database, Keeper(database, config, tasks)
        self.recorder = SharedRecorder(database, repository, self._keeper, config, tasks)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._readers = asyncio.Semaphore(_READERS)
        self._newest: dict[str, int] = {}  # The number of each owner's newest event.
        self._polled_up_to = 0
        self._arrivals: dict[str, asyncio.Event] = {}

    @classmethod
    async def open(
        cls, database: Postgres, repository: Repository, config: HistoryConfig, tasks: Tasks
    ) -> "SharedHistory":
        """The repository's tables must exist, since its outbox is read."""
        await database.migrate("history", MIGRATIONS)
        return cls(database, repository, config, tasks)

    async def keep_up(self) -> None:
        """Move what nodes have written, count usage and trim, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(_every(_BATCH_S, "brought up to date", self._catch_up))
            group.create_task(_every(_UPKEEP_S, "metered", self._keeper.count))
            group.create_task(_every(_UPKEEP_S, "trimmed", self._keeper.trim))

    async def import_from(self, path: Path) -> None:
        """Copy a stopped machine's `history.db`, if it has one, into a history with no events."""
        await importing.copy(path, self._database)

    async def of(self, owner: str, sandbox_id: str) -> SandboxHistory | None:
        async with self._settled(owner):
            return await reading.history(self._database, owner, sandbox_id)

    async def ended(
        self, owner: str, metadata: Mapping[str, str], after: Place | None, limit: int
    ) -> list[SandboxHistory]:
        async with self._settled(owner):
            return await reading.ended(self._database, owner, metadata, after, limit)

    async def events(self, owner: str, query: EventQuery, limit: int) -> list[EventRecord]:
        async with self._settled(owner):
            return await reading.events(self._database, owner, query, limit)

    async def next_events(self, owner: str, after: int) -> list[EventRecord]:
        """Wait for the owner's events with numbers above `after`. This needs `keep_up` to run."""
        query = EventQuery(ascending=True, after_number=after)
        while True:
            arrival = self._arrivals.setdefault(owner, asyncio.Event())
            if self._newest.get(owner, 0) > after:
                async with self._turn(owner):
                    found = await reading.events(self._database, owner, query, FOLLOWED_AT_ONCE)
                if found:
                    return found
            await arrival.wait()

    async def entries(
        self, owner: str, sandbox_id: str, kind: EntryKind
    ) -> tuple[list[Any], bool] | None:
        """Entries that still wait in another process's recorder are not included."""
        await self.recorder.flush(sandbox_id=sandbox_id)
        async with self._settled(owner):
            return await reading.entries(self._database, owner, sandbox_id, kind)

    async def activity(self, owner: str, start: int, steps: int, step_s: int) -> list[Activity]:
        async with self._settled(owner):
            return await reading.activity(self._database, owner, start, steps, step_s)

    async def usage(self, since: int, until: int, period: Period) -> list[PeriodUse]:
        with contextlib.suppress(StoreFull):
            await self._keeper.count()
        async with self._turn(""):
            return await reading.usage(self._database, since, until, period)

    async def totals(self, owners: list[str]) -> dict[str, Totals]:
        async with self._settled(""):
            return await reading.totals(self._database, owners)

    async def _catch_up(self) -> None:
        await self._keeper.settle()
        sql = "SELECT owner, newest FROM history_shares WHERE newest > $1"
        for owner, newest in await self._database.rows(sql, self._polled_up_to):
            self._newest[owner], self._polled_up_to = newest, max(self._polled_up_to, newest)
            if arrival := self._arrivals.pop(owner, None):
                arrival.set()

    @contextlib.asynccontextmanager
    async def _settled(self, owner: str) -> AsyncIterator[None]:
        with contextlib.suppress(StoreFull):  # What is there can still be read.
            await self._keeper.settle()
        async with self._turn(owner):
            yield

    @contextlib.asynccontextmanager
    async def _turn(self, owner: str) -> AsyncIterator[None]:
        """Each owner reads one thing at a time, so that none can hold up the others."""
        async with self._turns.setdefault(owner, asyncio.Lock()), self._readers:
            yield


async def _every(period_s: float, done: str, work: Callable[[], Awaitable[None]]) -> None:
    attempts = Attempts(done)
    while True:
        with attempts.attempt():
            await work()
        await asyncio.sleep(period_s)
