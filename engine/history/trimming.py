"""Keeps the history within its age and its size. All calls here block, and do a bounded amount."""

import functools
import logging
import time
from collections.abc import Mapping
from sqlite3 import Connection

from engine.history.entries import EntryKind
from engine.store.schema import as_json

# Estimates of what a row takes beyond its text, with its indexes.
ROW_BYTES, SANDBOX_BYTES = 120, 500
ENTRY_SIZE = "length(CAST(entry AS BLOB)) + 50"
# Tier 0 is kept for the whole retention. The others hold the samples that are thinned out.
THINNED_AFTER_S = {1: 24 * 3600, 2: 3600}
_ROWS, _SANDBOXES = 5000, 100
FLOOD_BYTES = 512 * 1024  # A week of samples takes less.
# With fewer entries than this, an owner gives up old events, or new sandboxes would get no logs.
LEAST_ENTRY_SHARE = 0.25
ALL_KINDS = sum(1 << kind for kind in EntryKind)
_log = logging.getLogger(__name__)


def tier_of_sample(previous: float, moment: float) -> int:
    """The first sample of each quarter of an hour lasts longest, then the first of each minute."""
    return next((tier for tier, s in enumerate((900, 60)) if previous // s != moment // s), 2)


def charge(db: Connection, owner: str, size: float, of_entries: float = 0) -> None:
    sql = """INSERT INTO shares VALUES (?1, ?2, ?3)
        ON CONFLICT DO UPDATE SET bytes = bytes + ?2, entry_bytes = entry_bytes + ?3"""
    db.execute(sql, (owner, size, of_entries))


def charge_sandbox(db: Connection, key: int, size: float) -> None:
    sql = "UPDATE sandboxes SET bytes = bytes + ? WHERE key = ? RETURNING owner"
    for (owner,) in db.execute(sql, (size, key)).fetchall():
        charge(db, owner, size, size)


def delete_entries(db: Connection, where: str, values: Mapping[str, object]) -> int:
    sql = f"SELECT sandbox, total({ENTRY_SIZE}) FROM entries WHERE {where} GROUP BY +sandbox"
    for key, size in db.execute(sql, values).fetchall():
        charge_sandbox(db, key, -size)
    return db.execute(f"DELETE FROM entries WHERE {where}", values).rowcount


def expire(db: Connection, now: float, retention_s: float) -> bool:
    """Delete some of what is too old, and say whether more may be left."""
    cutoff = now - retention_s
    old = """(sandbox, kind, number) IN (SELECT sandbox, kind, number FROM entries
        WHERE tier = :tier AND time < :cutoff LIMIT :rows)"""
    deleted = [
        delete_entries(db, old, {"tier": tier, "cutoff": max(cutoff, now - age_s), "rows": _ROWS})
        for tier, age_s in {0: retention_s, **THINNED_AFTER_S}.items()
    ]
    deleted.append(_delete_events(db, "number < :cutoff", {"cutoff": int(cutoff * 1e6)}))
    db.execute("DELETE FROM activity WHERE slot < ?", (cutoff,))
    return _ROWS in deleted or _delete_sandboxes(db, "ended_at < :cutoff", {"cutoff": cutoff})


def make_room(db: Connection, limit_bytes: int) -> bool:
    """If the history is over its size, delete some of it, and say whether anything went.

    The owner that holds the most pays, with entries before events.
    """
    size = """SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    if db.execute(size).fetchone()[0] <= limit_bytes:
        return False
    shares = "SELECT owner, entry_bytes > bytes * ? FROM shares ORDER BY bytes DESC"
    for owner, has_spare_entries in db.execute(shares, (LEAST_ENTRY_SHARE,)).fetchall():
        steps = (
            (_drop_entries, _drop_events) if has_spare_entries else (_drop_events, _drop_entries)
        )
        if any(step(db, owner) for step in steps):
            return True
    return False


def purge(db: Connection, owner: str) -> bool:
    """Delete some of an owner's history, and say whether more may be left. Its usage stays."""
    if _delete_sandboxes(db, "owner = :owner", {"owner": owner}):
        return True
    for table in ("shares", "runs", "totals", "ends", "activity"):
        db.execute(f"DELETE FROM {table} WHERE owner = ?", (owner,))
    return False


def _drop_entries(db: Connection, owner: str) -> bool:
    """Take the entries of a sandbox that floods, or else of those that ended first, or of any."""
    largest = """SELECT key, bytes FROM sandboxes WHERE owner = ? AND bytes > 0
        ORDER BY bytes DESC LIMIT 1"""
    oldest = f"""SELECT key, bytes FROM sandboxes INDEXED BY ends_with_entries
        WHERE owner = ? AND bytes > 0 AND ended_at NOTNULL ORDER BY ended_at LIMIT {_SANDBOXES}"""
    chosen = db.execute(largest, (owner,)).fetchall()
    if chosen and chosen[0][1] < FLOOD_BYTES:
        chosen = db.execute(oldest, (owner,)).fetchall() or chosen
    freed = 0
    for key, size in chosen:
        delete_entries(db, "sandbox = :key", {"key": key})
        db.execute("UPDATE sandboxes SET bytes = 0, trimmed = ? WHERE key = ?", (ALL_KINDS, key))
        if (freed := freed + size) >= FLOOD_BYTES:
            break
    return bool(chosen)


def _drop_events(db: Connection, owner: str) -> bool:
    """Take the oldest updates, which a client can make at will, or else the oldest sandboxes."""
    own = {"owner": owner}
    updates = "owner = :owner AND kind = 'updated'"
    ended = "owner = :owner AND ended_at NOTNULL ORDER BY ended_at"
    if dropped := bool(_delete_events(db, updates, own)) or _delete_sandboxes(db, ended, own):
        warn_of_loss(owner)
    return dropped


def warn_of_loss(owner: str) -> None:
    _warn_once(owner, hour=int(time.monotonic()) // 3600)


@functools.lru_cache
def _warn_once(owner: str, hour: int) -> None:
    _log.warning("The history is full, so team %s loses its oldest events early", owner)


def _delete_events(db: Connection, where: str, values: Mapping[str, object]) -> int:
    chosen = f"number IN (SELECT number FROM events WHERE {where} ORDER BY number LIMIT {_ROWS})"
    size = f"total(length(event) + {ROW_BYTES})"
    sql = f"SELECT owner, {size} FROM events WHERE {chosen} GROUP BY +owner"
    for owner, freed in db.execute(sql, values).fetchall():
        charge(db, owner, -freed)
    return db.execute(f"DELETE FROM events WHERE {chosen}", values).rowcount


def _delete_sandboxes(db: Connection, where: str, values: Mapping[str, object]) -> bool:
    sql = f"""SELECT key, owner, (SELECT length(summary) FROM summaries WHERE key = sandboxes.key)
        FROM sandboxes WHERE {where} LIMIT {_SANDBOXES}"""
    rows = db.execute(sql, values).fetchall()
    if not rows:
        return False
    among, keys = "IN (SELECT value FROM json_each(:keys))", {"keys": as_json([r[0] for r in rows])}
    if _delete_events(db, f"sandbox {among}", keys) < _ROWS:  # Otherwise the next call goes on.
        delete_entries(db, f"sandbox {among}", keys)
        for _, owner, size in rows:
            charge(db, owner, -size - SANDBOX_BYTES)
        for table in ("sandboxes", "summaries"):
            db.execute(f"DELETE FROM {table} WHERE key {among}", keys)
    return True
