"""Moves events from the repository's outbox into the history. All calls here need its lock."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from engine.cluster.history.metering import Tally
from engine.cluster.history.tables import EVENT_SIZE, SANDBOX_SIZE, with_columns
from engine.cluster.postgres import Connection
from engine.records import EventRecord
from engine.store.schema import as_json

_EVENTS, _BYTES = 2000, 8 * 2**20  # In one transaction.
NOW = "extract(epoch FROM clock_timestamp())::float8"
_TAKE = f"""WITH oldest AS (
        SELECT number, octet_length(record) AS size FROM events WHERE number <= $1
        ORDER BY number LIMIT {_EVENTS}),
    summed AS (SELECT number, sum(size) OVER (ORDER BY number) - size AS before FROM oldest),
    taken AS (
        DELETE FROM events WHERE number = ANY(ARRAY(SELECT number FROM summed
            WHERE before < {_BYTES}))
        RETURNING number, record)
    SELECT number, record FROM taken ORDER BY number"""
_CHARGING = """ON CONFLICT (owner) DO UPDATE
    SET bytes = old.bytes + excluded.bytes, newest = greatest(old.newest, excluded.newest)"""
_ADD_SANDBOXES = f"""WITH named (id, owner, summary, latest) AS (
        SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[])),
    new AS (
        INSERT INTO history_summaries (id, summary, latest) SELECT id, summary, latest FROM named
        ON CONFLICT DO NOTHING RETURNING id),
    chosen AS (SELECT * FROM named WHERE id COLLATE "C" IN (SELECT id FROM new)),
    added AS (INSERT INTO history_sandboxes (id, owner) SELECT id, owner FROM chosen)
    INSERT INTO history_shares AS old (owner, bytes, newest)
    SELECT owner, sum({SANDBOX_SIZE}), 0 FROM chosen GROUP BY owner {_CHARGING}"""
_ADD_EVENTS = f"""WITH added AS (
        INSERT INTO history_events SELECT * FROM
            unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[])
        RETURNING *),
    numbered AS (UPDATE history_state SET last_number = (SELECT max(number) FROM added))
    INSERT INTO history_shares AS old (owner, bytes, newest)
    SELECT owner, sum({EVENT_SIZE}), max(number) FROM added GROUP BY owner {_CHARGING}"""
_SET_CREATED = """UPDATE history_summaries SET created = event
    FROM unnest($1::text[], $2::text[]) AS new (sandbox, event) WHERE id = sandbox"""
_SET_ENDED = """WITH new (sandbox, event, time) AS (
        SELECT * FROM unnest($1::text[], $2::text[], $3::float8[])),
    described AS (UPDATE history_summaries SET latest = event FROM new WHERE id = sandbox)
    UPDATE history_sandboxes SET ended_at = time FROM new WHERE id = sandbox"""
_STOPPED_SINCE = """SELECT id FROM unnest($1::text[], $2::bigint[]) AS assumed (id, since)
    WHERE EXISTS (SELECT FROM history_events WHERE sandbox = assumed.id
        AND (kind = 'killed' OR kind = 'paused' AND number >= since))"""
_record = msgspec.json.Decoder(EventRecord).decode


async def move_events(db: Connection, horizon: int) -> bool:
    """Move some events whose places in the outbox are up to `horizon`. Say if more may be left.

    One sandbox's events are committed one after another, so their places are in order.
    """
    if rows := await db.fetch(_TAKE, horizon):
        await _add_events(db, [_record(text) for _, text in rows])
    return bool(rows and rows[-1]["number"] < horizon)


async def assume_running(db: Connection, records: Sequence[EventRecord]) -> None:
    """Begin the history of sandboxes that were running before there was one."""
    ids, times = [each.sandbox.id for each in records], [_in_us(each) for each in records]
    stopped = {key for (key,) in await db.fetch(_STOPPED_SINCE, ids, times)}
    records = [each for each in records if each.sandbox.id not in stopped]
    tally = await Tally.load(db, records, await db.fetchval(f"SELECT {NOW}"))
    for record in records:
        tally.assume(record)
    await _add_sandboxes(db, records)
    await tally.save(db)


async def _add_events(db: Connection, records: Sequence[EventRecord]) -> None:
    [(number, ids, now)] = await db.fetch(f"SELECT last_number, repeats, {NOW} FROM history_state")
    repeats = set(ids)
    records = [each for each in records if each.id not in repeats]
    tally = await Tally.load(db, records, now)
    events, created, ended = [], [], []
    for record in records:
        number, key = max(number + 1, _in_us(record)), record.sandbox.id
        event = replace(record.event, run_ended_at=tally.count(record))
        text = as_json(event)
        events.append((number, record.id, key, record.owner, event.kind, text))
        if event.kind == "created":
            created.append((key, text))
        elif event.kind == "killed":
            ended.append((key, text, event.time))
    await _add_sandboxes(db, records)
    await with_columns(db, _ADD_EVENTS, events)
    await with_columns(db, _SET_CREATED, created)
    await with_columns(db, _SET_ENDED, ended)
    await tally.save(db)


async def _add_sandboxes(db: Connection, records: Sequence[EventRecord]) -> None:
    """Add those that are new, each as its first event describes it."""
    first = {each.sandbox.id: each for each in reversed(records)}
    rows = [(key, it.owner, as_json(it.sandbox), as_json(it.event)) for key, it in first.items()]
    await with_columns(db, _ADD_SANDBOXES, rows)


def _in_us(record: EventRecord) -> int:
    return int(record.event.time * 1e6)
