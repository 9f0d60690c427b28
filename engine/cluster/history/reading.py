"""Queries of the history. Each is one statement, and finds only what belongs to `owner`."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from engine.cluster.history.chunks import gap
from engine.cluster.postgres import Postgres
from engine.history.entries import DECODERS, EntryKind
from engine.history.events import EventQuery, SandboxHistory
from engine.history.metering import Activity, Period, PeriodUse, Totals, Use, fill_steps
from engine.history.reading import decode_history
from engine.records import EventRecord, LifecycleEvent, SandboxSummary
from engine.store.repository import Place
from engine.store.schema import as_json

_SEARCHED = 10_000  # Sandboxes that one statement looks at, so that none takes long.
_PERIODS = {
    "hour": 'YYYY-MM-DD"T"HH24":00Z"',
    "day": "YYYY-MM-DD",
    "month": "YYYY-MM",
    "all": '"all"',
}
_event = msgspec.json.Decoder(LifecycleEvent).decode
_summary = msgspec.json.Decoder(SandboxSummary).decode


async def history(database: Postgres, owner: str, sandbox_id: str) -> SandboxHistory | None:
    sql = """SELECT summary, created, latest, trimmed
        FROM history_sandboxes JOIN history_summaries USING (id) WHERE id = $1 AND owner = $2"""
    row = await database.row(sql, _storable(sandbox_id), owner)
    return decode_history(*row) if row else None


async def ended(
    database: Postgres, owner: str, metadata: Mapping[str, str], after: Place | None, limit: int
) -> list[SandboxHistory]:
    # A search for one pair's text spares sending nearly all that do not match. The last that was
    # looked at is always sent, as the place from which to go on.
    pair = as_json(dict(itertools.islice(metadata.items(), 1)))[1:-1]
    order = "ORDER BY ended_at DESC, id DESC"
    sql = f"""SELECT ended_at, id, summary, created, latest, trimmed FROM (
            SELECT id, ended_at, trimmed, row_number() OVER ({order}) AS place
            FROM history_sandboxes WHERE owner = $1 AND ended_at NOTNULL
            AND (ended_at, id) < ($2, $3) {order} LIMIT {_SEARCHED}) page,
        LATERAL (SELECT summary, created, latest FROM history_summaries WHERE id = page.id
            AND (strpos(summary, $4) > 0 OR place = {_SEARCHED}) OFFSET 0) described
        {order} LIMIT $5"""
    ended_at, key = after or (math.inf, "")
    found: list[SandboxHistory] = []
    while len(found) < limit and (
        rows := await database.rows(sql, owner, ended_at, _storable(key), pair, max(limit, 20))
    ):
        ended_at, key, *_ = rows[-1]
        histories = (decode_history(*row[2:]) for row in rows)
        found += (each for each in histories if metadata.items() <= each.sandbox.metadata.items())
    return found[:limit]


async def events(
    database: Postgres, owner: str, query: EventQuery, limit: int
) -> list[EventRecord]:
    values: list[object] = [owner, query.after_number, limit, query.offset]
    where = "owner = $1"
    if query.sandbox_id is not None:
        values.append(_storable(query.sandbox_id))
        where = "sandbox = (SELECT id FROM history_sandboxes WHERE id = $5 AND owner = $1)"
    if query.kinds:
        values.append(query.kinds)
        where += f" AND kind = ANY(${len(values)})"
    order = f"ORDER BY number {'ASC' if query.ascending else 'DESC'}"
    sql = f"""SELECT id, (SELECT summary FROM history_summaries WHERE id = sandbox), event, number
        FROM (SELECT * FROM history_events WHERE {where} AND number > $2 {order}
            LIMIT $3 OFFSET $4) page {order}"""
    return [
        EventRecord(event_id, owner, _summary(summary), _event(text), number)
        for event_id, summary, text, number in await database.rows(sql, *values)
    ]


async def entries(
    database: Postgres, owner: str, sandbox_id: str, kind: EntryKind
) -> tuple[list[Any], bool] | None:
    sql = """SELECT trimmed, number, entries FROM history_sandboxes
        LEFT JOIN history_entries ON sandbox = id AND kind = $3 WHERE id = $1 AND owner = $2
        ORDER BY number"""
    if not (rows := await database.rows(sql, _storable(sandbox_id), owner, kind)):
        return None
    # Only whole chunks are deleted, so those at the edges of the gap hold some entries too many.
    first, cut = gap(kind, rows[-1]["number"] or 0)
    kept: list[Any] = []
    for _, last, text in rows:
        if text:
            chunk = DECODERS[kind].decode(f"[{text}]")
            numbered = enumerate(chunk, last - len(chunk) + 1)
            kept += (entry for number, entry in numbered if not first < number <= cut)
    return kept, bool(rows[0]["trimmed"] & 1 << kind)


async def activity(
    database: Postgres, owner: str, start: int, steps: int, step_s: int
) -> list[Activity]:
    # Where nothing changed, as many sandboxes ran as just before the next change.
    sql = """SELECT coalesce(
            (SELECT running_before FROM history_activity WHERE owner = $1 AND slot >= $3
                ORDER BY slot LIMIT 1),
            (SELECT running FROM history_meters WHERE owner = $1), 0),
        ARRAY(SELECT ROW((slot - $2) / $4, max(peak), sum(starts),
                (array_agg(running_before ORDER BY slot))[1])
            FROM history_activity WHERE owner = $1 AND slot >= $2 AND slot < $3
            GROUP BY (slot - $2) / $4)"""
    [(running, rows)] = await database.rows(sql, owner, start, start + steps * step_s, step_s)
    return fill_steps(rows, running, start, steps, step_s)


async def usage(database: Postgres, since: int, until: int, period: Period) -> list[PeriodUse]:
    sql = """SELECT to_char(to_timestamp(hour) AT TIME ZONE 'UTC', $1) COLLATE "C", owner,
            sum(sandbox_s), sum(vcpu_s), sum(mib_s)
        FROM history_usage WHERE hour >= $2 AND hour < $3 GROUP BY 1, 2 ORDER BY 1, 2"""
    rows = await database.rows(sql, _PERIODS[period], since, until)
    return [PeriodUse(name, owner, Use(*use)) for name, owner, *use in rows]


async def totals(database: Postgres, owners: list[str]) -> dict[str, Totals]:
    sql = """SELECT owner,
            ARRAY(SELECT ROW(reason, count) FROM history_ends WHERE owner = asked.owner),
            coalesce(sandbox_s, 0), coalesce(vcpu_s, 0), coalesce(mib_s, 0)
        FROM unnest($1::text[]) AS asked (owner) LEFT JOIN history_totals USING (owner)"""
    rows = await database.rows(sql, owners)
    return {owner: Totals(Use(*use), dict(ends)) for owner, ends, *use in rows}


def _storable(sandbox_id: str) -> str:
    """PostgreSQL refuses a NUL. No id has the character that follows it, which sorts the same."""
    return sandbox_id.replace("\0", "\1")
