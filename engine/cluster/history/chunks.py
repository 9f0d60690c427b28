"""Entries are stored in chunks, each of one sandbox and kind. A node writes many as one row."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.cluster.history.tables import CHUNK_SIZE
from engine.cluster.history.trimming import delete_chunks
from engine.cluster.postgres import Connection
from engine.history.entries import MOST_KEPT, Entry, EntryKind
from engine.history.writing import MOST_IN_A_BATCH
from engine.store.schema import as_json

# In one transaction, unless a single batch has more. Ten entries count as a further chunk.
_BATCHES, _CHUNKS = 200, 5000
ADD_BATCH = """WITH new AS (
        INSERT INTO history_writers AS old VALUES ($1, $2) ON CONFLICT (id)
        DO UPDATE SET batch = $2, wrote_at = now() WHERE old.batch < $2 RETURNING 1)
    INSERT INTO history_batches (sandboxes, kinds, counts, times, texts)
    SELECT $3, $4, $5, $6, $7 FROM new"""
_CHOOSE = f"""SELECT array_agg(number) FROM (
        SELECT number, sum(chunks) OVER (ORDER BY number) - chunks AS before FROM (
            SELECT number, (SELECT sum(1 + count / 10) FROM unnest(counts) count) AS chunks
            FROM history_batches WHERE number <= $1 ORDER BY number LIMIT {_BATCHES}) oldest) summed
    WHERE before < {_CHUNKS}"""
# The tiers are those of `tier_of_sample`. The answer is each list that is over its limit.
_MOVE = f"""WITH batches AS (DELETE FROM history_batches WHERE number = ANY($1) RETURNING *),
    arrived AS (
        SELECT chunk.*, known.owner, coalesce(lag(time) OVER own, known.sampled_at) AS previous,
            sum(count) OVER own + coalesce((
                SELECT number FROM history_entries WHERE sandbox = known.id AND kind = chunk.kind
                ORDER BY number DESC LIMIT 1), 0) AS last
        FROM batches, unnest(sandboxes, kinds, counts, times, texts) WITH ORDINALITY
            AS chunk (sandbox, kind, count, time, entries, place),
            LATERAL (SELECT * FROM history_sandboxes WHERE id = chunk.sandbox OFFSET 0) known
        WINDOW own AS (PARTITION BY sandbox, kind ORDER BY batches.number, place)),
    added AS (
        INSERT INTO history_entries SELECT sandbox, kind, last, count, CASE
            WHEN kind != {EntryKind.SAMPLE:d} OR floor(previous / 900) != floor(time / 900) THEN 0
            WHEN floor(previous / 60) != floor(time / 60) THEN 1 ELSE 2 END, time, entries
        FROM arrived),
    sums AS (
        SELECT sandbox, owner, sum({CHUNK_SIZE}) AS size,
            max(time) FILTER (WHERE kind = {EntryKind.SAMPLE:d}) AS sampled,
            bit_or((count >= {MOST_IN_A_BATCH} OR last > ($2::int[])[kind + 1])::int << kind) AS cut
        FROM arrived GROUP BY 1, 2),
    charged AS (
        UPDATE history_sandboxes SET bytes = bytes + size, trimmed = trimmed | coalesce(cut, 0),
            sampled_at = coalesce(sampled, sampled_at)
        FROM sums WHERE id = sandbox),
    shared AS (
        UPDATE history_shares SET bytes = bytes + size, entry_bytes = entry_bytes + size
        FROM (SELECT owner AS whose, sum(size) AS size FROM sums GROUP BY 1) owners
        WHERE owner = whose)
    SELECT sandbox, kind, max(last) FROM arrived WHERE last > ($2::int[])[kind + 1] GROUP BY 1, 2"""
_BETWEEN = """SELECT chunk.ctid FROM unnest($1::text[], $2::int[], $3::bigint[], $4::bigint[])
    AS gap (sandbox, kind, first, cut) JOIN history_entries chunk USING (sandbox, kind)
    WHERE number > first AND number - count >= first AND number <= cut"""


class Chunk(NamedTuple):
    sandbox_id: str
    kind: EntryKind
    length: int
    time: float
    text: str


def chunks_of(sandbox_id: str, kind: EntryKind, entries: Sequence[Entry]) -> Iterator[Chunk]:
    parts = [entries]
    if kind is EntryKind.SAMPLE:  # The first of each minute is kept for longer than the rest.
        minutes = (list(some) for _, some in itertools.groupby(entries, lambda e: e.time // 60))
        parts = [part for minute in minutes for part in (minute[:1], minute[1:]) if part]
    for part in parts:
        newest = max(each.time for each in part)
        yield Chunk(sandbox_id, kind, len(part), newest, as_json(part)[1:-1])


def gap(kind: EntryKind, last: int) -> tuple[int, int]:
    """A limit drops the entries whose numbers are above the first of these, up to the second."""
    if kind not in MOST_KEPT:
        return 0, 0
    first = MOST_KEPT[kind] // 10
    return first, last - (MOST_KEPT[kind] - first)


async def move_batches(db: Connection, horizon: int) -> bool:
    """Move some batches with numbers up to `horizon`, and say whether more may be left.

    Entries of a sandbox that the history does not know are dropped.
    """
    if not (numbers := await db.fetchval(_CHOOSE, horizon)):
        return False
    over = await db.fetch(_MOVE, numbers, [MOST_KEPT.get(kind) for kind in EntryKind])
    if gaps := [(key, kind, *gap(EntryKind(kind), last)) for key, kind, last in over]:
        await delete_chunks(db, _BETWEEN, *zip(*gaps, strict=True))
    return horizon not in numbers
