"""Copies one machine's `history.db` into a cluster.

Each step adds only what is missing, and the last one marks the copy as complete. So a copy that was
cut short is simply made again.
"""

import asyncio
import itertools
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from engine.cluster.history.tables import (
    CHUNK_SIZE,
    EVENT_SIZE,
    SANDBOX_SIZE,
    changing,
    with_columns,
)
from engine.cluster.postgres import Connection, Postgres
from engine.errors import AlreadyExists
from engine.history.database import HistoryDatabase

_ROWS = 2000
_STEP_S, _FINISHING_S = 60, 600
_Rows = list[tuple[Any, ...]]


def _as_chunks(rows: _Rows) -> _Rows:
    """Join entries that follow one another, and that will expire within the same minute."""

    def chunk_of(placed: tuple[int, tuple[Any, ...]]) -> object:
        place, (sandbox_id, kind, number, tier, time, _) = placed
        return sandbox_id, kind, number - place, tier, time // 60

    chunks: _Rows = []
    for _, placed in itertools.groupby(enumerate(rows), chunk_of):
        ids, kinds, numbers, tiers, times, texts = zip(*(row for _, row in placed), strict=True)
        chunks.append(
            (ids[0], kinds[0], numbers[-1], len(ids), tiers[0], max(times), ",".join(texts))
        )
    return chunks


class _Copy(NamedTuple):
    source: str
    key: str  # The source's columns by which it is paged.
    columns: str
    target: str
    types: str
    convert: Callable[[_Rows], _Rows] = list


_COPIES = (
    _Copy(
        "sandboxes", "key", "id, owner, ended_at, sampled_at, trimmed",
        "history_sandboxes", "text text float8 float8 int",
    ),
    _Copy(
        "sandboxes CROSS JOIN summaries USING (key)", "key", "id, summary, created, latest",
        "history_summaries", "text text text text",
    ),
    _Copy(
        "events CROSS JOIN sandboxes ON key = sandbox", "number",
        "number, events.id, sandboxes.id, events.owner, kind, event",
        "history_events", "bigint text text text text text",
    ),
    _Copy(
        "entries CROSS JOIN sandboxes ON key = sandbox", "sandbox, kind, number",
        "id, kind, number, tier, time, entry",
        "history_entries", "text int bigint int int float8 text", _as_chunks,
    ),
    _Copy("usage", "hour, owner", "*", "history_usage", "bigint text float8 float8 float8"),
    _Copy("totals", "owner", "*", "history_totals", "text float8 float8 float8"),
    _Copy("ends", "owner, reason", "*", "history_ends", "text text bigint"),
    _Copy("activity", "owner, slot", "*", "history_activity", "text bigint int int int"),
)  # fmt: skip
_ADD_UP = f"""
    UPDATE history_sandboxes SET bytes =
        (SELECT coalesce(sum({CHUNK_SIZE}), 0) FROM history_entries WHERE sandbox = id);
    DELETE FROM history_shares;
    INSERT INTO history_shares SELECT owner, sum(size), sum(entry_bytes), max(number) FROM (
        SELECT owner, bytes + {SANDBOX_SIZE} AS size, bytes AS entry_bytes, 0 AS number
        FROM history_sandboxes JOIN history_summaries USING (id)
        UNION ALL SELECT owner, {EVENT_SIZE}, 0, number FROM history_events) sizes
    GROUP BY owner"""


async def copy(path: Path, target: Postgres) -> None:
    if not await asyncio.to_thread(path.exists):
        return
    source = await HistoryDatabase.open(path)
    try:
        last = "SELECT ifnull(max(seq), 0) FROM sqlite_sequence WHERE name = 'events'"
        [(number,)] = await source.read(_fetch, last)
        if await target.value("SELECT imported FROM history_state") == number:
            return
        for each in _COPIES:
            await _copy_table(source, target, each)
        repeats = [key for (key,) in await source.read(_fetch, "SELECT id FROM last_batch")]
    finally:
        await source.close()
    async with changing(target, _FINISHING_S) as db:
        await _require_empty(db)
        await db.execute(_ADD_UP)
        sql = "UPDATE history_state SET last_number = $1, imported = $1, repeats = $2"
        await db.execute(sql, number, repeats)


async def discard_copy(target: Postgres) -> None:
    """Delete what `copy` has added. The cluster must have no history of its own."""
    async with changing(target, _FINISHING_S) as db:
        await db.execute(f"TRUNCATE history_shares, {', '.join(each.target for each in _COPIES)}")
        await db.execute("UPDATE history_state SET last_number = 0, imported = NULL")


async def _copy_table(source: HistoryDatabase, target: Postgres, table: _Copy) -> None:
    arrays = ", ".join(f"${place}::{name}[]" for place, name in enumerate(table.types.split(), 1))
    insert = f"INSERT INTO {table.target} SELECT * FROM unnest({arrays}) ON CONFLICT DO NOTHING"
    width = table.key.count(",") + 1
    select = f"""SELECT {table.key}, {table.columns} FROM {table.source}
        WHERE ({table.key}) > ({", ".join("?" * width)}) ORDER BY {table.key} LIMIT {_ROWS}"""
    after: tuple[object, ...] = (-1,) * width  # SQLite sorts this before any text too.
    while rows := await source.read(_fetch, select, *after):
        after = rows[-1][:width]
        async with changing(target, _STEP_S) as db:
            await _require_empty(db)
            await with_columns(db, insert, table.convert([row[width:] for row in rows]))


async def _require_empty(db: Connection) -> None:
    if await db.fetchval("SELECT last_number FROM history_state"):
        raise AlreadyExists("the cluster already has a history of its own")


def _fetch(db: sqlite3.Connection, sql: str, *values: object) -> _Rows:
    return db.execute(sql, values).fetchall()
