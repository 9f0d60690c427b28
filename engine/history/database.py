"""The file `history.db`: its tables, and the threads in which it is read and written."""

import asyncio
import queue
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from engine.store.database import Database, explaining

_READERS = 3
_P = ParamSpec("_P")
_T = TypeVar("_T")

MIGRATIONS = (
    """
    -- `created` and `latest` are events. `bytes` counts the sandbox's entries.
    CREATE TABLE sandboxes (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, created TEXT,
        latest TEXT NOT NULL, ended_at REAL, sampled_at REAL NOT NULL DEFAULT 0,
        bytes INTEGER NOT NULL DEFAULT 0, trimmed INTEGER NOT NULL DEFAULT 0);
    CREATE INDEX ends_by_owner ON sandboxes (owner, ended_at, id) WHERE ended_at NOTNULL;
    CREATE INDEX ends_by_age ON sandboxes (ended_at) WHERE ended_at NOTNULL;
    CREATE INDEX sandboxes_by_size ON sandboxes (owner, bytes);
    CREATE INDEX ends_with_entries ON sandboxes (owner, ended_at)
        WHERE ended_at NOTNULL AND bytes > 0;
    -- Apart from the above, since metadata can be large and that row changes often.
    CREATE TABLE summaries (key INTEGER PRIMARY KEY, summary TEXT NOT NULL);

    -- A number is the event's time in microseconds, raised if need be to keep the order.
    CREATE TABLE events (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, sandbox INTEGER NOT NULL,
        owner TEXT NOT NULL, kind TEXT NOT NULL, event TEXT NOT NULL);
    CREATE INDEX events_by_sandbox ON events (sandbox, number, kind);
    CREATE INDEX events_by_owner ON events (owner, number, kind);
    -- The last events to arrive, which arrive again if the repository could not forget them.
    CREATE TABLE last_batch (id TEXT NOT NULL);

    CREATE TABLE entries (
        sandbox INTEGER, kind INTEGER, number INTEGER, tier INTEGER NOT NULL, time REAL NOT NULL,
        entry TEXT NOT NULL, PRIMARY KEY (sandbox, kind, number)) WITHOUT ROWID;
    CREATE INDEX entries_by_age ON entries (tier, time);
    -- Roughly how much of the file each owner takes, and how much of that is entries.
    CREATE TABLE shares (
        owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL, entry_bytes INTEGER NOT NULL) WITHOUT ROWID;

    CREATE TABLE runs (
        sandbox INTEGER PRIMARY KEY, owner TEXT NOT NULL, vcpus INTEGER NOT NULL,
        memory_mib INTEGER NOT NULL, counted_until REAL NOT NULL);
    CREATE INDEX runs_by_owner ON runs (owner);
    CREATE TABLE usage (
        hour INTEGER, owner TEXT, sandbox_s REAL, vcpu_s REAL, mib_s REAL,
        PRIMARY KEY (hour, owner)) WITHOUT ROWID;
    CREATE TABLE totals (
        owner TEXT PRIMARY KEY, sandbox_s REAL, vcpu_s REAL, mib_s REAL) WITHOUT ROWID;
    CREATE TABLE ends (
        owner TEXT, reason TEXT, count INTEGER, PRIMARY KEY (owner, reason)) WITHOUT ROWID;
    -- A row for each slot of time in which a run began or ended.
    CREATE TABLE activity (
        owner TEXT, slot INTEGER, running_before INTEGER, peak INTEGER, starts INTEGER,
        PRIMARY KEY (owner, slot)) WITHOUT ROWID;
    CREATE INDEX activity_by_age ON activity (slot)
    """,
)


class HistoryDatabase:
    """Runs a function on a connection, as one transaction. Reads never wait for a write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer, self._writing = self._connect(), ThreadPoolExecutor(1)
        self._readers, self._reading = (
            queue.SimpleQueue[sqlite3.Connection](),
            ThreadPoolExecutor(_READERS),
        )
        for _ in range(_READERS):
            self._readers.put(self._connect())

    @classmethod
    async def open(cls, path: Path) -> "HistoryDatabase":
        # It needs no ballast, since the history can wait for room.
        migrated = await Database.open(path, MIGRATIONS, verify=False, ballast=False)
        try:
            return cls(path)
        finally:
            await migrated.close()

    async def close(self) -> None:
        def close_all() -> None:
            self._reading.shutdown()
            self._writing.shutdown()
            while not self._readers.empty():
                self._readers.get().close()
            self._writer.close()

        await asyncio.to_thread(close_all)

    async def read(
        self,
        work: Callable[Concatenate[sqlite3.Connection, _P], _T],
        *arguments: _P.args,
        **keywords: _P.kwargs,
    ) -> _T:
        def run() -> _T:
            connection = self._readers.get()
            try:
                with explaining(self._path), connection:
                    connection.execute("BEGIN")
                    return work(connection, *arguments, **keywords)
            finally:
                self._readers.put(connection)

        return await asyncio.get_running_loop().run_in_executor(self._reading, run)

    async def write(self, work: Callable[[sqlite3.Connection], _T]) -> _T:
        def run() -> _T:
            with explaining(self._path), self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                return work(self._writer)

        return await asyncio.get_running_loop().run_in_executor(self._writing, run)

    def _connect(self) -> sqlite3.Connection:
        with explaining(self._path):
            connection = sqlite3.connect(
                self._path, timeout=2, isolation_level=None, check_same_thread=False
            )
            # The last of these opens its files now, so that it works when descriptors run out.
            connection.executescript(
                "PRAGMA synchronous=FULL; PRAGMA journal_size_limit=8388608; PRAGMA user_version"
            )
        return connection
