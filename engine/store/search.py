"""Finds one page of sandboxes in SQLite, by walking the index of the rarest wanted label."""

import contextlib
import heapq
import itertools
import math
import sqlite3

from engine.records import SandboxRecord
from engine.store import labels
from engine.store.repository import Place, SandboxQuery
from engine.store.schema import decode

_MAX_LABELS = 8  # A query's further pairs are compared with the records alone.
_COMMON = 500  # Counting a label's sandboxes stops here.
_ALSO_HAS = """AND EXISTS (SELECT 1 FROM labels AS other WHERE other.label = ?
    AND (other.paused, other.started_at, other.id) = (own.paused, own.started_at, own.id))"""


def find_page(
    connection: sqlite3.Connection, owner: str, query: SandboxQuery, after: Place | None, limit: int
) -> list[SandboxRecord]:
    """Do the work of `Repository.page`. This call blocks."""
    states = (False, True) if query.paused is None else (query.paused,)

    def frequency(label: int) -> int:
        some = "SELECT 1 FROM labels WHERE label = ? AND paused IN (?, ?) LIMIT ?"
        parameters = label, states[0], states[-1], _COMMON
        return int(connection.execute(f"SELECT count(*) FROM ({some})", parameters).fetchone()[0])

    with contextlib.ExitStack() as stack:
        connection.execute("BEGIN")  # A sandbox that is paused meanwhile must appear only once.
        stack.callback(connection.rollback)
        wanted = labels.of_query(owner, query, _MAX_LABELS)
        searches = [sorted(wanted, key=frequency) if len(wanted) > 1 else wanted]
        if query.metadata:
            searches.append([labels.of_many_pairs(owner)])
        walks = [
            stack.enter_context(contextlib.closing(_walk(connection, each, paused, query, after)))
            for each in searches
            for paused in states
        ]
        rows = heapq.merge(*walks, reverse=not query.ascending)
        records = (decode(SandboxRecord, key, text) for _, key, text in rows)
        matches = (each for each in records if each.owner == owner and query.matches(each))
        return list(itertools.islice(matches, limit))


def _walk(
    connection: sqlite3.Connection,
    wanted: list[int],
    paused: bool,
    query: SandboxQuery,
    after: Place | None,
) -> sqlite3.Cursor:
    """Select in order the sandboxes that have all of these labels."""
    since = -math.inf if query.started_since is None else query.started_since - 1e-6
    low, high = (since, ""), (math.inf, "")
    if after:
        low, high = (max(low, after), high) if query.ascending else (low, after)
    order = "ASC" if query.ascending else "DESC"
    return connection.execute(
        f"""SELECT started_at, id, (SELECT record FROM sandboxes WHERE id = own.id)
            FROM labels AS own WHERE paused = ?
            AND (started_at, id) > (?, ?) AND (started_at, id) < (?, ?)
            AND label = ? {_ALSO_HAS * (len(wanted) - 1)}
            ORDER BY started_at {order}, id {order}""",
        (paused, *low, *high, *wanted),
    )
