"""Keeps the history within its age and its size. Calls need its lock, and do a bounded amount."""

import math

from engine.cluster.history.tables import CHUNK_SIZE, EVENT_SIZE, SANDBOX_SIZE
from engine.cluster.postgres import Connection
from engine.history.trimming import ALL_KINDS, LEAST_ENTRY_SHARE, THINNED_AFTER_S, warn_of_loss

_ROWS, _SANDBOXES = 5000, 500
_MOST_BYTES = 4 * 2**20  # Of entries that one step frees, unless a single sandbox has more.
_ROW_BYTES = 500  # About what deleting an event frees. A sandbox frees several times that.
_OLD_CHUNKS = f"""SELECT ctid FROM history_entries WHERE tier = $1 AND time < $2
    ORDER BY time LIMIT {_ROWS}"""
_DELETE_ACTIVITY = f"""WITH gone AS (DELETE FROM history_activity WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM history_activity WHERE slot < $1 ORDER BY slot LIMIT {_ROWS})) RETURNING 1)
    SELECT count(*) FROM gone"""
_CHUNKS_OF = "SELECT ctid FROM history_entries WHERE sandbox = ANY($1)"
# A sandbox that floods comes first, then those that ended first, then any.
_TO_EMPTY = f"""UPDATE history_sandboxes SET trimmed = {ALL_KINDS} WHERE id = ANY(ARRAY(
        SELECT id FROM (
            SELECT id, sum(bytes) OVER (ORDER BY weight DESC, ended_at ROWS UNBOUNDED PRECEDING)
                - bytes AS freed
            FROM history_sandboxes WHERE owner = $1 AND weight > 0
            ORDER BY weight DESC, ended_at LIMIT {_SANDBOXES}) first
        WHERE freed < $2))
    RETURNING id"""


async def expire(db: Connection, now: float, retention_s: float) -> bool:
    """Delete some of what is too old, and say whether more may be left."""
    cutoff = now - retention_s
    deleted = [
        await delete_chunks(db, _OLD_CHUNKS, tier, max(cutoff, now - age_s))
        for tier, age_s in {0: retention_s, **THINNED_AFTER_S}.items()
    ]
    deleted.append(await _delete_events(db, "number < $1 ORDER BY number", int(cutoff * 1e6)))
    deleted.append(await db.fetchval(_DELETE_ACTIVITY, math.ceil(cutoff)))
    await db.execute("DELETE FROM history_writers WHERE wrote_at < now() - interval '7 days'")
    old = "ended_at < $1 ORDER BY ended_at"
    return await _delete_sandboxes(db, old, cutoff) or _ROWS in deleted


async def make_room(db: Connection, limit_bytes: int) -> bool:
    """If the history is over its size, delete some of it, and say whether anything went.

    The owner that holds the most pays, with entries before events. Tables do not shrink, so the
    size is the sum of the owners' shares.
    """
    size = await db.fetchval("SELECT coalesce(sum(bytes), 0)::bigint FROM history_shares")
    if (excess := size - limit_bytes) <= 0:
        return False
    shares = (
        "SELECT owner, entry_bytes > bytes * $1::float8 FROM history_shares ORDER BY bytes DESC"
    )
    for owner, has_spare_entries in await db.fetch(shares, LEAST_ENTRY_SHARE):
        steps = [_drop_entries, _drop_events]
        for step in steps if has_spare_entries else reversed(steps):
            if await step(db, owner, excess):
                return True
    return False


async def purge(db: Connection, owner: str) -> bool:
    """Delete some of an owner's history, and say whether more may be left. Its usage stays."""
    if await _delete_sandboxes(db, "owner = $1", owner):
        return True
    for table in ("shares", "runs", "meters", "totals", "ends", "activity"):
        await db.execute(f"DELETE FROM history_{table} WHERE owner = $1", owner)
    return False


async def delete_chunks(db: Connection, chosen: str, *values: object) -> int:
    """Delete the chunks whose `ctid` the query `chosen` gives, and return how many there were."""
    sql = f"""WITH gone AS (
            DELETE FROM history_entries WHERE ctid = ANY(ARRAY({chosen}))
            RETURNING sandbox, {CHUNK_SIZE} AS size),
        freed AS (
            UPDATE history_sandboxes SET bytes = bytes - size
            FROM (SELECT sandbox, sum(size) AS size FROM gone GROUP BY 1) sums WHERE id = sandbox
            RETURNING owner, size),
        {_refund("size")} SELECT count(*) FROM gone"""
    return int(await db.fetchval(sql, *values))


async def _drop_entries(db: Connection, owner: str, excess: int) -> bool:
    ids = [key for (key,) in await db.fetch(_TO_EMPTY, owner, min(excess, _MOST_BYTES))]
    return bool(ids and await delete_chunks(db, _CHUNKS_OF, ids))


async def _drop_events(db: Connection, owner: str, excess: int) -> bool:
    """Take the oldest updates, which a client can make at will, or else the oldest sandboxes."""
    updates = "owner = $1 AND kind = 'updated' ORDER BY number"
    ended = "owner = $1 AND ended_at NOTNULL ORDER BY ended_at"
    rows = excess // _ROW_BYTES + 1
    dropped = bool(await _delete_events(db, updates, owner, rows))
    if dropped := dropped or await _delete_sandboxes(db, ended, owner, rows // 4 + 1):
        warn_of_loss(owner)
    return dropped


async def _delete_events(db: Connection, where: str, value: object, most: int = _ROWS) -> int:
    sql = f"""WITH freed AS (
            DELETE FROM history_events WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM history_events WHERE {where} LIMIT $2))
            RETURNING owner, {EVENT_SIZE} AS size),
        {_refund("0")} SELECT count(*) FROM freed"""
    return int(await db.fetchval(sql, value, min(most, _ROWS)))


async def _delete_sandboxes(
    db: Connection, where: str, value: object, most: int = _SANDBOXES
) -> bool:
    chosen = f"SELECT ARRAY(SELECT id FROM history_sandboxes WHERE {where} LIMIT $2)"
    if not (ids := await db.fetchval(chosen, value, min(most, _SANDBOXES))):
        return False
    events = await _delete_events(db, "sandbox = ANY($1)", ids)
    chunks = await delete_chunks(db, f"{_CHUNKS_OF} LIMIT {_ROWS}", ids)
    if _ROWS not in (events, chunks):  # Otherwise the next call goes on.
        sql = f"""WITH described AS (DELETE FROM history_summaries WHERE id = ANY($1) RETURNING *),
            gone AS (DELETE FROM history_sandboxes WHERE id = ANY($1) RETURNING id, owner),
            freed AS (SELECT owner, {SANDBOX_SIZE} AS size FROM gone JOIN described USING (id)),
            {_refund("0")} SELECT"""
        await db.execute(sql, ids)
    return True


def _refund(of_entries: str) -> str:
    """Return a clause that takes the sizes in the relation `freed` off their owners' shares."""
    return f"""refunded AS (
        UPDATE history_shares SET bytes = bytes - size, entry_bytes = entry_bytes - {of_entries}
        FROM (SELECT owner AS whose, sum(size) AS size FROM freed GROUP BY 1) owners
        WHERE owner = whose)"""
