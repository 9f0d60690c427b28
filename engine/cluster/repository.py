"""The `Repository` of a cluster, in PostgreSQL."""

import asyncio
import math
import time
import weakref
from collections.abc import Collection
from typing import Any

import asyncpg
from msgspec.structs import replace

from engine.cluster.postgres import Connection, Postgres, lock
from engine.errors import Conflict
from engine.records import EventRecord, JobRecord, JobStatus, Layer, SandboxRecord, Secret, Template
from engine.store import labels
from engine.store.repository import (
    Change,
    Charge,
    Delete,
    Forget,
    Kind,
    Place,
    Put,
    Record,
    Refund,
    SandboxQuery,
    Usage,
)
from engine.store.schema import TABLES, as_json, decode

_NEXT_VERSION = "WITH next AS (UPDATE versions SET catalog = catalog + 1 RETURNING catalog)"
_LOADING_S = 120
_SEARCHES_EACH = 2


class PostgresRepository:
    """It writes whatever it is told to. A node uses `NodeRepository`, which adds the fences."""

    def __init__(self, database: Postgres) -> None:
        self.database = database
        self._turns = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def close(self) -> None:
        """The pool is its opener's to close."""

    async def verify(self) -> None:
        """Looking for damage is left to the database's operator."""

    async def get(self, kind: type[Kind], key: str) -> Kind | None:
        if "\0" in key:
            return None
        text = await self.database.value(f"SELECT record FROM {_rows_of(kind)} AND id = $1", key)
        return decode(kind, key, text) if text else None

    async def load(self, kind: type[Kind]) -> list[Kind]:
        async with self.database.connection(_LOADING_S) as db:
            rows = await db.fetch(f"SELECT id, record FROM {_rows_of(kind)} ORDER BY number")
        return [decode(kind, *row) for row in rows]

    async def commit(self, *changes: Change) -> None:
        async with self.database.transaction() as db:
            for change in changes:
                await self.apply(db, change)

    async def page(
        self, owner: str, query: SandboxQuery, after: Place | None, limit: int
    ) -> list[SandboxRecord]:
        order, beyond = ("ASC", ">") if query.ascending else ("DESC", "<")
        where, values = _selection(owner, query)
        started_at, last_id = after or (-math.inf if query.ascending else math.inf, "")
        sql = f"""SELECT id, record FROM sandboxes WHERE {where}
            AND (started_at, id) {beyond} ($4, $5)
            ORDER BY started_at {order}, id {order} LIMIT $6"""
        rows = await self._search(sql, *values, started_at, last_id.partition("\0")[0], limit)
        return [each for row in rows if query.matches(each := decode(SandboxRecord, *row))]

    async def count_running(self, owner: str, query: SandboxQuery) -> int:
        where, values = _selection(owner, query)
        sql = f"SELECT count(*) FROM sandboxes WHERE {where} AND state <> 'paused'"
        return int((await self._search(sql, *values))[0][0])

    async def unpaused(self) -> list[SandboxRecord]:
        rows = await self.database.rows("SELECT id, record FROM sandboxes WHERE state <> 'paused'")
        return [decode(SandboxRecord, *row) for row in rows]

    async def overdue(self, now: float, limit: int) -> list[str]:
        sql = "SELECT id FROM sandboxes WHERE state = 'paused' AND deadline <= $1 ORDER BY deadline"
        return [key for (key,) in await self.database.rows(f"{sql} LIMIT $2", now, limit)]

    async def events(self, limit: int) -> list[EventRecord]:
        sql = "SELECT id, record FROM events ORDER BY number LIMIT $1"
        return [decode(EventRecord, *row) for row in await self.database.rows(sql, limit)]

    async def referenced(self, checkpoint_ids: Collection[str]) -> set[str]:
        sql = """SELECT wanted FROM unnest($1::text[]) AS wanted
            WHERE (SELECT true FROM sandboxes WHERE checkpoint_id = wanted LIMIT 1)
            OR (SELECT true FROM catalog WHERE checkpoints @> ARRAY[wanted] LIMIT 1)
            OR (SELECT true FROM layers WHERE checkpoint_id = wanted LIMIT 1)"""
        return {key for (key,) in await self.database.rows(sql, list(checkpoint_ids))}

    async def usage(self, owner: str) -> Usage:
        sql = "SELECT sum(paused), sum(windows) FROM totals WHERE owner = $1"
        [totals] = await self.database.rows(sql, owner)
        return Usage(*(int(each or 0) for each in totals))

    async def unsettled(self, owner: str, ignoring: Collection[str], limit: int) -> dict[str, bool]:
        return await self._unsettled(owner, ignoring, limit, "true")

    async def apply(self, db: Connection, change: Change) -> None:
        """Make one change in a transaction that the caller has begun."""
        match change:
            case Put(Template() | Secret() as record):
                await self._put_in_catalog(db, record, as_json(record), None)
            case Put(EventRecord() as event):
                sql = "INSERT INTO events (id, owner, record) VALUES ($1, $2, $3)"
                await db.execute(sql, event.id, event.owner, as_json(event))
            case Put(record):
                await put_row(db, TABLES[type(record)], row_of(record))
            case Delete(kind, key) if kind in (Template, Secret):
                sql = f"""{_NEXT_VERSION} UPDATE catalog SET record = NULL, name = NULL,
                    checkpoints = '{{}}', version = (TABLE next), changed_at = now()
                    WHERE kind = $1 AND id = $2"""
                await db.execute(sql, TABLES[kind], key)
            case Delete(kind, key):
                await db.execute(f"DELETE FROM {TABLES[kind]} WHERE id = $1", key)
            case Forget(event_ids):
                await db.execute("DELETE FROM events WHERE id = ANY ($1)", list(event_ids))
            case Charge():
                await _charge(db, change)
            case Refund():
                await _refund(db, change)

    async def _put_in_catalog(
        self, db: Connection, record: Template | Secret, text: str, replacing: int | None
    ) -> None:
        """If `replacing` is given, the row must have that version, where 0 stands for no row."""
        sql = f"""{_NEXT_VERSION}
            INSERT INTO catalog (kind, id, owner, name, record, checkpoints, version)
            VALUES ($1, $2, $3, $4, $5, $6, (TABLE next)) ON CONFLICT (kind, id) DO UPDATE
            SET owner = $3, name = $4, record = $5, checkpoints = $6, version = excluded.version
            WHERE $7::bigint IS NULL
                OR $7 = CASE WHEN catalog.record IS NULL THEN 0 ELSE catalog.version END
            RETURNING true"""
        checkpoints = sorted(record.checkpoint_ids) if isinstance(record, Template) else []
        row = TABLES[type(record)], record.id, record.owner, record.name, text, checkpoints
        try:
            if await db.fetchval(sql, *row, replacing):
                return
        except asyncpg.UniqueViolationError:
            pass  # Its name has been taken.
        raise Conflict(f"'{record.name or record.id}' was changed meanwhile; try again")

    async def _unsettled(
        self, owner: str, ignoring: Collection[str], limit: int, chargeable: str
    ) -> dict[str, bool]:
        sql = f"""SELECT checkpoint_id, windows IS NULL FROM holds
            WHERE owner = $1 AND (let_go OR windows IS NULL) AND CASE
                WHEN windows IS NOT NULL THEN NOT is_held(checkpoint_id, owner)
                ELSE checkpoint_id <> ALL ($2) AND is_held(checkpoint_id, owner) AND {chargeable}
            END LIMIT $3"""
        return {row[0]: row[1] for row in await self.database.rows(sql, owner, [*ignoring], limit)}

    async def _search(self, sql: str, *values: object) -> list[asyncpg.Record]:
        """The first value is the owner, whose searches must leave connections for the others."""
        turn = self._turns.setdefault(str(values[0]), asyncio.Semaphore(_SEARCHES_EACH))
        async with turn, self.database.transaction() as db:
            # The best index depends on how rare the labels are, so no plan is kept.
            await db.execute("SET LOCAL plan_cache_mode = force_custom_plan")
            return await db.fetch(sql, *values)


def row_of(record: Record) -> dict[str, Any]:
    row: dict[str, Any] = {"id": record.id, "owner": record.owner, "record": as_json(record)}
    match record:
        case SandboxRecord():
            row |= {
                "state": record.state.value,
                "started_at": record.started_at,
                "deadline": record.deadline,
                "checkpoint_id": record.checkpoint_id,
                "vcpus": record.shape.vcpus,
                "memory_mib": record.shape.memory_mib,
                "labels": labels.of_all(record.owner, record.template_id, record.options.metadata),
            }
        case JobRecord():
            row["finished"] = record.finished
        case Layer():
            row["checkpoint_id"] = record.checkpoint_id
    return row


def failed_job(record: JobRecord, reason: str) -> JobRecord:
    return replace(record, status=JobStatus.ERROR, error=reason, updated_at=time.time())


async def put_row(db: Connection, table: str, row: dict[str, Any], only_if: str = "true") -> bool:
    """Add a row, or replace the one with its id if that meets `only_if`. Say whether it did."""
    places = ", ".join(f"${number}" for number in range(1, len(row) + 1))
    sql = f"""INSERT INTO {table} ({", ".join(row)}) VALUES ({places}) ON CONFLICT (id) DO UPDATE
        SET {", ".join(f"{name} = excluded.{name}" for name in row)}
        WHERE {only_if} RETURNING true"""
    return bool(await db.fetchval(sql, *row.values()))


def _rows_of(kind: type[Record]) -> str:
    if kind in (Template, Secret):
        return f"catalog WHERE kind = '{TABLES[kind]}' AND record IS NOT NULL"
    return f"{TABLES[kind]} WHERE true"


def _selection(owner: str, query: SandboxQuery) -> tuple[str, list[object]]:
    state = {None: "true", True: "state = 'paused'", False: "state <> 'paused'"}[query.paused]
    wanted = labels.of_all(owner, query.template_id, query.metadata)
    since = -math.inf if query.started_since is None else _earliest_start(query.started_since)
    where = f"owner = $1 AND {state} AND ($2::bigint[] = '{{}}' OR labels @> $2)"
    return f"{where} AND started_at >= $3", [owner, wanted, since]


def _earliest_start(since: float) -> float:
    """Return the first time that is `since` or later once it is rounded, as `matches` rounds."""
    early, late = since - 2e-6, since + 2e-6
    while early < (middle := (early + late) / 2) < late:
        early, late = (early, middle) if round(middle, 6) >= since else (middle, late)
    return late


async def _charge(db: Connection, charge: Charge) -> None:
    await lock(db, f"windows of {charge.owner}")
    sql = """WITH charged AS (
            UPDATE holds SET windows = $3 WHERE checkpoint_id = $2 AND owner = $1
            AND windows IS NULL RETURNING windows),
        counted AS (
            INSERT INTO windows SELECT $1, unnest(windows), 1 FROM charged
            ON CONFLICT (owner, number) DO UPDATE SET charges = windows.charges + 1
            RETURNING charges)
        SELECT add_to_totals($1, 0, (SELECT count(*) FROM counted WHERE charges = 1))"""
    await db.execute(sql, charge.owner, charge.checkpoint_id, sorted(set(charge.windows)))


async def _refund(db: Connection, refund: Refund) -> None:
    await lock(db, f"windows of {refund.owner}")
    sql = """DELETE FROM holds WHERE checkpoint_id = $2 AND owner = $1 AND NOT is_held($2, $1)
        RETURNING windows"""
    if windows := await db.fetchval(sql, *refund):
        among = "owner = $1 AND number = ANY ($2)"
        sql = f"""WITH kept AS (
                UPDATE windows SET charges = charges - 1 WHERE {among} AND charges > 1),
            freed AS (DELETE FROM windows WHERE {among} AND charges = 1 RETURNING true)
            SELECT add_to_totals($1, 0, -(SELECT count(*) FROM freed))"""
        await db.execute(sql, refund.owner, windows)
