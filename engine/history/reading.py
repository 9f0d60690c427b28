"""Queries of the history. All calls here block, and find only what belongs to `owner`."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping
from sqlite3 import Connection
from typing import Any

import msgspec

from engine.history.entries import DECODERS, EntryKind
from engine.history.events import EventQuery, SandboxHistory
from engine.records import EventRecord, LifecycleEvent, SandboxSummary
from engine.store.repository import Place
from engine.store.schema import as_json

_HISTORIES = (
    "SELECT summary, created, latest, trimmed FROM sandboxes CROSS JOIN summaries USING (key)"
)
_event = msgspec.json.Decoder(LifecycleEvent).decode
_summary = msgspec.json.Decoder(SandboxSummary).decode


def history(db: Connection, owner: str, sandbox_id: str) -> SandboxHistory | None:
    row = db.execute(f"{_HISTORIES} WHERE id = ? AND owner = ?", (sandbox_id, owner)).fetchone()
    return decode_history(*row) if row else None


def ended(
    db: Connection, owner: str, metadata: Mapping[str, str], after: Place | None, limit: int
) -> list[SandboxHistory]:
    """Return ended sandboxes with this metadata, the latest to end first."""
    # A search for one pair's text spares decoding nearly all that do not match.
    pair = as_json(dict(itertools.islice(metadata.items(), 1)))[1:-1]
    sql = f"""{_HISTORIES} WHERE owner = ? AND ended_at NOTNULL AND (ended_at, id) < (?, ?)
        AND instr(summary, ?) ORDER BY ended_at DESC, id DESC"""
    with contextlib.closing(db.execute(sql, (owner, *(after or (math.inf, "")), pair))) as rows:
        found = itertools.starmap(decode_history, rows)
        matches = (each for each in found if metadata.items() <= each.sandbox.metadata.items())
        return list(itertools.islice(matches, limit))


def events(db: Connection, owner: str, query: EventQuery, limit: int) -> list[EventRecord]:
    @functools.cache
    def summary(key: int) -> SandboxSummary:
        return _summary(
            db.execute("SELECT summary FROM summaries WHERE key = ?", (key,)).fetchone()[0]
        )

    where = "owner = :owner"
    if query.sandbox_id is not None:
        where = "sandbox = (SELECT key FROM sandboxes WHERE id = :sandbox_id AND owner = :owner)"
    if query.kinds:
        where += " AND kind IN (SELECT value FROM json_each(:kinds))"
    sql = f"""SELECT id, sandbox, event, number FROM events WHERE {where} AND number > :after_number
        ORDER BY number {"ASC" if query.ascending else "DESC"} LIMIT :limit OFFSET :offset"""
    values = {"owner": owner, "limit": limit, "kinds": as_json(query.kinds)}
    rows = db.execute(sql, msgspec.structs.asdict(query) | values).fetchall()
    return [
        EventRecord(event_id, owner, summary(key), _event(text), number)
        for event_id, key, text, number in rows
    ]


def entries(
    db: Connection, owner: str, sandbox_id: str, kind: EntryKind
) -> tuple[list[Any], bool] | None:
    """Return a sandbox's entries in the order of their arrival, and whether any were dropped."""
    sql = "SELECT key, trimmed FROM sandboxes WHERE id = ? AND owner = ?"
    if (found := db.execute(sql, (sandbox_id, owner)).fetchone()) is None:
        return None
    sql = "SELECT entry FROM entries WHERE sandbox = ? AND kind = ? ORDER BY number"
    [text] = db.execute(f"SELECT group_concat(entry) FROM ({sql})", (found[0], kind)).fetchone()
    return DECODERS[kind].decode(f"[{text or ''}]"), bool(found[1] & 1 << kind)


def decode_history(summary: str, created: str | None, latest: str, trimmed: int) -> SandboxHistory:
    first = _event(created) if created else None
    return SandboxHistory(_summary(summary), first, _event(latest), trimmed)
