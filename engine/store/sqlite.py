"""The `Repository` of a single machine, in one SQLite file."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from engine.records import EventRecord, SandboxRecord
from engine.store.database import Database, Statement, explaining
from engine.store.repository import (
    Change,
    Charge,
    Delete,
    Forget,
    Kind,
    Place,
    Put,
    Refund,
    SandboxQuery,
    Usage,
)
from engine.store.schema import MIGRATIONS, TABLES, as_json, decode, search_columns
from engine.store.search import find_page

_IN_LIST = "IN (SELECT value FROM json_each(?1))"


class SqliteRepository:
    """Reads have connections of their own, so they never wait for a commit to reach the disk.

    A lookup by key takes microseconds and runs on the event loop. A search runs in a thread.
    """

    def __init__(self, path: Path, writer: Database) -> None:
        self._path, self._writer = path, writer
        self._for_lookups, self._for_searches = self._connect(), self._connect()
        self._searching = ThreadPoolExecutor(1)

    @classmethod
    async def open(cls, path: Path) -> "SqliteRepository":
        return cls(path, await Database.open(path, MIGRATIONS, verify=False))

    async def close(self) -> None:
        await asyncio.to_thread(self._searching.shutdown)
        self._for_lookups.close()
        self._for_searches.close()
        await self._writer.close()

    async def verify(self) -> None:
        def check() -> None:
            with explaining(self._path), contextlib.closing(self._connect()) as connection:
                if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                    raise sqlite3.DatabaseError(verdict)

        await asyncio.to_thread(check)

    async def get(self, kind: type[Kind], key: str) -> Kind | None:
        return self.get_now(kind, key)

    async def load(self, kind: type[Kind]) -> list[Kind]:
        rows = await self._writer.read(f"SELECT id, record FROM {TABLES[kind]} ORDER BY rowid")
        return [decode(kind, *row) for row in rows]

    async def commit(self, *changes: Change) -> None:
        await self._writer.write(*map(_statement, changes))

    async def page(
        self, owner: str, query: SandboxQuery, after: Place | None, limit: int
    ) -> list[SandboxRecord]:
        with explaining(self._path):
            return await asyncio.get_running_loop().run_in_executor(
                self._searching, find_page, self._for_searches, owner, query, after, limit
            )

    async def unpaused(self) -> list[SandboxRecord]:
        rows = self._read("SELECT id, record FROM sandboxes WHERE paused = 0")
        return [decode(SandboxRecord, *row) for row in rows]

    async def overdue(self, now: float, limit: int) -> list[str]:
        sql = "SELECT id FROM sandboxes WHERE paused = 1 AND deadline <= ? ORDER BY deadline"
        return [key for (key,) in self._read(f"{sql} LIMIT ?", now, limit)]

    async def events(self, limit: int) -> list[EventRecord]:
        rows = self._read("SELECT id, record FROM events ORDER BY rowid LIMIT ?", limit)
        return [decode(EventRecord, *row) for row in rows]

    async def referenced(self, checkpoint_ids: Collection[str]) -> set[str]:
        sql = f"""SELECT checkpoint_id FROM holds WHERE holders > 0 AND checkpoint_id {_IN_LIST}
            UNION SELECT checkpoint_id FROM layers WHERE checkpoint_id {_IN_LIST}"""
        return {key for (key,) in self._read(sql, as_json(list(checkpoint_ids)))}

    async def usage(self, owner: str) -> Usage:
        rows = self._read("SELECT paused, windows FROM totals WHERE owner = ?", owner)
        return Usage(*rows[0]) if rows else Usage()

    async def unsettled(self, owner: str, ignoring: Collection[str], limit: int) -> dict[str, bool]:
        sql = f"""SELECT checkpoint_id, holders FROM holds WHERE (holders = 0 OR windows IS NULL)
            AND owner = ?2 AND (holders = 0 OR checkpoint_id NOT {_IN_LIST}) LIMIT ?3"""
        rows = self._read(sql, as_json(list(ignoring)), owner, limit)
        return {key: holders > 0 for key, holders in rows}

    # The engine's synchronous getters use these three. They are no part of `Repository`.

    def get_now(self, kind: type[Kind], key: str) -> Kind | None:
        rows = self._read(f"SELECT record FROM {TABLES[kind]} WHERE id = ?", key)
        return decode(kind, key, rows[0][0]) if rows else None

    def page_now(
        self, owner: str, query: SandboxQuery, after: Place | None, limit: int
    ) -> list[SandboxRecord]:
        with explaining(self._path):
            return find_page(self._for_lookups, owner, query, after, limit)

    def ids_now(self, kind: type[Kind]) -> list[str]:
        return [key for (key,) in self._read(f"SELECT id FROM {TABLES[kind]}")]

    def _read(self, sql: str, *parameters: object) -> list[Any]:
        with explaining(self._path):
            return self._for_lookups.execute(sql, parameters).fetchall()

    def _connect(self) -> sqlite3.Connection:
        with explaining(self._path):
            connection = sqlite3.connect(
                self._path, timeout=2, isolation_level=None, check_same_thread=False
            )
            # This opens its files now, so that reads work even when descriptors have run out.
            connection.execute("PRAGMA user_version").fetchall()
        return connection


def _statement(change: Change) -> Statement:
    match change:
        case Put(record):
            row = {"owner": record.owner, "record": as_json(record), **search_columns(record)}
            # Not INSERT OR REPLACE, which removes the old row without running its triggers.
            sql = f"""INSERT INTO {TABLES[type(record)]} (id, {", ".join(row)})
                VALUES (?{", ?" * len(row)}) ON CONFLICT DO UPDATE
                SET {", ".join(f"{name} = excluded.{name}" for name in row)}"""
            return sql, (record.id, *row.values())
        case Delete(kind, key):
            return f"DELETE FROM {TABLES[kind]} WHERE id = ?", (key,)
        case Forget(event_ids):
            oldest = "rowid IN (SELECT rowid FROM events ORDER BY rowid LIMIT ?2)"
            sql = f"DELETE FROM events WHERE {oldest} AND id {_IN_LIST}"
            return sql, (as_json(event_ids), len(event_ids))
        case Charge(owner, key, windows):
            sql = "UPDATE holds SET windows = ? WHERE checkpoint_id = ? AND owner = ?"
            return f"{sql} AND windows IS NULL", (as_json(sorted(set(windows))), key, owner)
        case Refund(owner, key):
            sql = "DELETE FROM holds WHERE checkpoint_id = ? AND owner = ? AND holders = 0"
            return sql, (key, owner)
