"""The history's tables, and the transaction in which they are changed."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from engine.cluster.postgres import TIMEOUT_S, Connection, Postgres, lock

# Estimates of what a row takes beyond its text, with its indexes.
EVENT_BYTES, SANDBOX_BYTES, CHUNK_BYTES = 300, 1000, 180
EVENT_SIZE = f"octet_length(event) + {EVENT_BYTES}"
SANDBOX_SIZE = f"octet_length(summary) + {SANDBOX_BYTES}"
CHUNK_SIZE = f"octet_length(entries) + {CHUNK_BYTES}"

# JSON is kept as text, since `jsonb` cannot hold the NUL that users' text can.
MIGRATIONS = (
    """
    -- `imported` is the last number of a machine that joined, and `repeats` are the ids of its
    -- last events, which its outbox may still have held.
    CREATE TABLE history_state (
        last_number bigint NOT NULL, imported bigint, repeats text[] NOT NULL DEFAULT '{}');
    INSERT INTO history_state VALUES (0);

    -- `bytes` counts the sandbox's entries. The index is on `weight`, which is that in units of
    -- 512 KiB, so that most updates leave it alone.
    CREATE TABLE history_sandboxes (
        id text COLLATE "C" PRIMARY KEY, owner text NOT NULL, ended_at float8,
        sampled_at float8 NOT NULL DEFAULT 0, trimmed int NOT NULL DEFAULT 0,
        bytes bigint NOT NULL DEFAULT 0,
        weight bigint GENERATED ALWAYS AS ((bytes + 524287) / 524288) STORED
    ) WITH (fillfactor = 80);
    CREATE INDEX ON history_sandboxes (owner, ended_at, id);
    CREATE INDEX ON history_sandboxes (ended_at) WHERE ended_at NOTNULL;
    CREATE INDEX ON history_sandboxes (owner, weight DESC, ended_at) WHERE weight > 0;
    CREATE TABLE history_summaries (
        id text COLLATE "C" PRIMARY KEY, summary text NOT NULL, created text, latest text NOT NULL);

    -- A number is the event's time in microseconds, raised if need be to keep the order.
    CREATE TABLE history_events (
        number bigint PRIMARY KEY, id text NOT NULL, sandbox text COLLATE "C" NOT NULL,
        owner text NOT NULL, kind text NOT NULL, event text NOT NULL);
    CREATE INDEX ON history_events (sandbox, number);
    CREATE INDEX ON history_events (owner, number, kind);
    CREATE INDEX ON history_events (owner, number) WHERE kind = 'updated';

    -- A row is a chunk: `count` entries with commas between, of which the last has `number`.
    CREATE TABLE history_entries (
        sandbox text COLLATE "C", kind int, number bigint, count int NOT NULL, tier int NOT NULL,
        time float8 NOT NULL, entries text NOT NULL, PRIMARY KEY (sandbox, kind, number));
    CREATE INDEX ON history_entries (tier, time);
    -- A row holds all the chunks that a node wrote at once.
    CREATE TABLE history_batches (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, sandboxes text[] NOT NULL,
        kinds int[] NOT NULL, counts int[] NOT NULL, times float8[] NOT NULL,
        texts text[] NOT NULL);
    -- Each process's last batch, which arrives again if the answer was lost.
    CREATE TABLE history_writers (
        id text PRIMARY KEY, batch bigint NOT NULL, wrote_at timestamptz NOT NULL DEFAULT now());

    -- Roughly how much each owner takes, how much of that is entries, and its newest event.
    CREATE TABLE history_shares (
        owner text PRIMARY KEY, bytes bigint NOT NULL, entry_bytes bigint NOT NULL DEFAULT 0,
        newest bigint NOT NULL);

    CREATE TABLE history_runs (
        sandbox text COLLATE "C" PRIMARY KEY, owner text NOT NULL, vcpus int NOT NULL,
        memory_mib int NOT NULL, since_ms bigint NOT NULL);
    -- The sums of each owner's runs.
    CREATE TABLE history_meters (
        owner text PRIMARY KEY, running bigint NOT NULL, meter text NOT NULL);
    CREATE TABLE history_usage (
        hour bigint, owner text COLLATE "C", sandbox_s float8, vcpu_s float8, mib_s float8,
        PRIMARY KEY (hour, owner));
    CREATE TABLE history_totals (
        owner text PRIMARY KEY, sandbox_s float8, vcpu_s float8, mib_s float8);
    CREATE TABLE history_ends (owner text, reason text, count bigint, PRIMARY KEY (owner, reason));
    -- A row for each slot of time in which a run began or ended.
    CREATE TABLE history_activity (
        owner text, slot bigint, running_before int, peak int, starts int,
        PRIMARY KEY (owner, slot));
    CREATE INDEX ON history_activity (slot)
    """,
)
# These tables grow fast, and a plan that was made for a small one would go on reading all of it.
_PLANNING = "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off"


@contextlib.asynccontextmanager
async def changing(database: Postgres, timeout_s: float = TIMEOUT_S) -> AsyncIterator[Connection]:
    async with database.transaction(timeout_s) as db:
        await db.execute(_PLANNING)
        await lock(db, "history")
        yield db


async def with_columns(db: Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """Run a statement that takes each column of `rows` as an array, unless there are none."""
    if rows:
        await db.execute(sql, *zip(*rows, strict=True))
