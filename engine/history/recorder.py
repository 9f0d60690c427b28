"""Gathers what happens to sandboxes, and writes it to the history in batches.

An event is committed to the repository together with the change that it describes, and is moved
from there, so no crash loses one. Entries wait in memory.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from sqlite3 import Connection

from engine.config import HistoryConfig
from engine.errors import EngineError, explained
from engine.history import metering, trimming, writing
from engine.history.backlog import Attempts, Backlog, Waiting
from engine.history.database import HistoryDatabase
from engine.history.entries import Entry, EntryKind
from engine.history.events import describe
from engine.records import EventRecord, SandboxRecord, State
from engine.store.repository import Change, Forget, Put, Repository
from engine.util.failpoints import failpoint
from engine.util.tasks import Tasks, outcome

_BATCH_S, _UPKEEP_S = 1, 10
_EVENTS = 200  # In one transaction.


class Recorder:
    def __init__(
        self, database: HistoryDatabase, repository: Repository, config: HistoryConfig, tasks: Tasks
    ) -> None:
        self._database, self._repository, self._tasks = database, repository, tasks
        self._retention_s, self._limit_bytes = config.days * 86400, config.size_mib * 2**20
        self.enabled = config.days > 0
        self._backlog, self._attempts = Backlog(), Attempts()
        self._assumed: list[EventRecord] = []
        self._has_events = True  # A crash may have left some.
        self._lock = asyncio.Lock()
        self._arrivals: dict[str, asyncio.Event] = {}

    async def commit(self, change: Change, event: EventRecord) -> None:
        """Commit a change to the repository, and its event with it."""
        await self._repository.commit(change, *([Put(event)] if self.enabled else []))
        self._has_events = self.enabled

    def add(self, sandbox_id: str, entry: Entry) -> None:
        """Keep an entry of a sandbox whose first event has been committed."""
        if self.enabled:
            self._backlog.add(sandbox_id, entry)

    def assume_running(self, records: Iterable[SandboxRecord]) -> None:
        """Take note of the sandboxes that ran on while the server was down."""
        running = (each for each in records if each.state is State.RUNNING and self.enabled)
        self._assumed = [describe(each, "resumed") for each in running]

    def arrival(self, owner: str) -> asyncio.Event:
        """Return an event that is set when the history next gains an event of this owner."""
        return self._arrivals.setdefault(owner, asyncio.Event())

    def unwritten(self, sandbox_id: str, kind: EntryKind) -> list[Entry]:
        """Return the entries that are held up because the history cannot be written."""
        waiting = self._backlog.waiting.get((sandbox_id, kind), ())
        return list(waiting) if self._attempts.failing else []

    async def settle(self, entries_of: tuple[str, EntryKind] | None = None) -> None:
        """Write the events that are waiting, and these entries, so that a read finds them."""
        if self._has_events or self._lock.locked() or entries_of in self._backlog.waiting:
            await self.flush()

    async def flush(self, *, counting: bool = False, sandbox_id: str | None = None) -> None:
        """Write all that is waiting, whichever sandbox is named. After a failure it waits on."""
        await outcome(self._tasks.spawn(self._flush(counting)))

    async def run(self) -> None:
        upkeep_at = 0.0
        while True:
            if time.monotonic() >= upkeep_at:
                upkeep_at = time.monotonic() + _UPKEEP_S
                await self.flush(counting=True)
                await self._trim()
            elif self._has_events or self._backlog.waiting:
                await self.flush()
            await asyncio.sleep(_BATCH_S)

    async def purge(self, owner: str) -> None:
        async with self._lock:
            await self._write_all(counting=False)
        await self._repeat(functools.partial(trimming.purge, owner=owner))

    async def _flush(self, counting: bool) -> None:
        async with self._lock:
            with self._attempts.attempt():
                await self._write_all(counting)

    async def _write_all(self, counting: bool) -> None:
        # Taken before the events are read, so that each entry's sandbox is known when it arrives.
        entries = self._backlog.take()
        self._has_events, now = False, time.time()
        try:
            while len(events := await self._repository.events(_EVENTS)) == _EVENTS:
                await self._write(events, {}, None)
                await self._forget(events)
            if events or entries or counting:
                await self._write(events, entries, now if counting else None)
            entries = {}
            await self._forget(events)
        except EngineError:
            self._has_events = True
            self._backlog.put_back(entries)
            raise

    async def _write(self, events: list[EventRecord], entries: Waiting, now: float | None) -> None:
        def work(db: Connection) -> None:
            writing.assume_running(db, self._assumed)
            writing.add_events(db, events)
            writing.add_entries(db, entries)
            if now and self.enabled:
                metering.count_until(db, now)
            elif now:  # While no history is kept, the end of a run would go unnoticed.
                metering.forget_runs(db)

        with explained("write the history"):
            await failpoint("history.writing")
        await self._database.write(work)
        self._assumed = []
        for owner in {each.owner for each in events} & self._arrivals.keys():
            self._arrivals.pop(owner).set()

    async def _forget(self, events: list[EventRecord]) -> None:
        if events:
            with explained("write the history"):
                await failpoint("history.written")
            await self._repository.commit(Forget([each.id for each in events]))

    async def _trim(self) -> None:
        with contextlib.suppress(EngineError):  # `flush` has logged why, or will.
            if self.enabled:
                await self._repeat(lambda db: trimming.expire(db, time.time(), self._retention_s))
            await self._repeat(lambda db: trimming.make_room(db, self._limit_bytes))

    async def _repeat(self, step: Callable[[Connection], bool]) -> None:
        """Run each step as a transaction of its own, and let batches in between."""
        batch_at = time.monotonic() + _BATCH_S
        while await self._database.write(step):
            if time.monotonic() >= batch_at:
                await self.flush()
                batch_at = time.monotonic() + _BATCH_S
