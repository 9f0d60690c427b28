"""Adds events and entries to the history. All calls here block."""

from collections.abc import Mapping, Sequence
from sqlite3 import Connection

from msgspec.structs import replace

from engine.history import metering, trimming
from engine.history.entries import MOST_KEPT, Entry, EntryKind
from engine.records import EventRecord
from engine.store.schema import as_json

Entries = Mapping[tuple[str, EntryKind], Sequence[Entry]]  # By sandbox and kind.
MOST_IN_A_BATCH = 2000  # Of one sandbox and kind. A full batch counts as having lost some.


def add_events(db: Connection, records: Sequence[EventRecord]) -> None:
    """Add the events, apart from those that the last call added."""
    if not records:
        return
    added = {key for (key,) in db.execute("DELETE FROM last_batch RETURNING id").fetchall()}
    ids = as_json([each.id for each in records])
    db.execute("INSERT INTO last_batch SELECT value FROM json_each(?)", (ids,))
    last = "SELECT seq FROM sqlite_sequence WHERE name = 'events'"
    [number] = db.execute(last).fetchone() or [0]
    for record in records:
        if record.id not in added:
            number = max(number + 1, int(record.event.time * 1e6))
            _add_event(db, record, number)


def assume_running(db: Connection, records: Sequence[EventRecord]) -> None:
    """Begin the history of sandboxes that were running before there was one."""
    for record in records:
        metering.assume_run(db, _key_of(db, record), record.owner, record.event)


def add_entries(db: Connection, entries: Entries) -> None:
    for (sandbox_id, kind), some in entries.items():
        sql = "SELECT key, sampled_at FROM sandboxes WHERE id = ?"
        for key, sampled_at in db.execute(sql, (sandbox_id,)).fetchall():
            _add_entries(db, key, kind, some, sampled_at)


def _add_event(db: Connection, record: EventRecord, number: int) -> None:
    key, owner, event = _key_of(db, record), record.owner, record.event
    if event.kind in ("created", "resumed"):
        metering.begin_run(db, key, owner, event)
    elif event.ends_run:
        event = replace(event, run_ended_at=metering.end_run(db, key, owner, event))
    else:
        metering.resize_run(db, key, owner, event)
    text = as_json(event)
    row = number, record.id, key, owner, event.kind, text
    db.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", row)
    trimming.charge(db, owner, len(text) + trimming.ROW_BYTES)
    if event.kind == "killed":
        metering.count_end(db, owner, event.cause.reason)
        sql = "UPDATE sandboxes SET latest = ?, ended_at = ? WHERE key = ?"
        db.execute(sql, (text, event.time, key))
    elif event.kind == "created":
        db.execute("UPDATE sandboxes SET created = ? WHERE key = ?", (text, key))


def _key_of(db: Connection, record: EventRecord) -> int:
    """Return the key of the event's sandbox, adding the sandbox if it is new."""
    if known := db.execute(
        "SELECT key FROM sandboxes WHERE id = ?", (record.sandbox.id,)
    ).fetchone():
        return int(known[0])
    sql = "INSERT INTO sandboxes (id, owner, latest) VALUES (?, ?, ?) RETURNING key"
    [(key,)] = db.execute(sql, (record.sandbox.id, record.owner, as_json(record.event)))
    summary = as_json(record.sandbox)
    db.execute("INSERT INTO summaries VALUES (?, ?)", (key, summary))
    trimming.charge(db, record.owner, len(summary) + trimming.SANDBOX_BYTES)
    return int(key)


def _add_entries(
    db: Connection, key: int, kind: EntryKind, entries: Sequence[Entry], sampled_at: float
) -> None:
    rows = []
    for entry in entries:
        tier = trimming.tier_of_sample(sampled_at, entry.time) if kind is EntryKind.SAMPLE else 0
        rows.append((tier, entry.time, entry))
        sampled_at = entry.time
    where = {"key": key, "kind": kind}
    own = "sandbox = :key AND kind = :kind"
    [last] = db.execute(f"SELECT ifnull(max(number), 0) FROM entries WHERE {own}", where).fetchone()
    # One statement, since this thread would wait for the interpreter's lock after each of many.
    text = as_json(rows)
    db.execute(
        """INSERT INTO entries SELECT :key, :kind, :last + 1 + key, json_extract(value, '$[0]'),
            json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(:rows)""",
        where | {"last": last, "rows": text},
    )
    sql = f"SELECT total({trimming.ENTRY_SIZE}) FROM entries WHERE {own} AND number > :last"
    trimming.charge_sandbox(db, key, db.execute(sql, where | {"last": last}).fetchone()[0])
    if kind is EntryKind.SAMPLE:
        db.execute("UPDATE sandboxes SET sampled_at = ? WHERE key = ?", (sampled_at, key))
        return
    # The first entries stay too, so that a flood cannot hide how a sandbox began.
    first = MOST_KEPT[kind] // 10
    cut = last + len(entries) - (MOST_KEPT[kind] - first)
    if cut > first:
        between = f"{own} AND number > :first AND number <= :cut"
        trimming.delete_entries(db, between, where | {"first": first, "cut": cut})
    if cut > first or len(entries) >= MOST_IN_A_BATCH:
        db.execute("UPDATE sandboxes SET trimmed = trimmed | ? WHERE key = ?", (1 << kind, key))
