"""Counts how long each owner's sandboxes run, and how many at once.

Time is counted for the sum of an owner's runs, so the work does not grow with their number. A run
that turns out to have ended before the time up to which it was counted leaves a credit. That is
taken off the owner's next use, so no figure ever falls.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from engine.cluster.history.tables import with_columns
from engine.cluster.postgres import Connection
from engine.history.metering import SLOT_S
from engine.records import EventRecord
from engine.store.schema import as_json

_HOUR_MS = 3_600_000  # Whole milliseconds, so that what is added and taken off cancels exactly.
_ADDING = """DO UPDATE SET sandbox_s = old.sandbox_s + excluded.sandbox_s,
    vcpu_s = old.vcpu_s + excluded.vcpu_s, mib_s = old.mib_s + excluded.mib_s"""
_ADD_USE = f"""WITH used (hour, owner, sandbox_s, vcpu_s, mib_s) AS (
        SELECT * FROM unnest($1::bigint[], $2::text[], $3::float8[], $4::float8[], $5::float8[])),
    hourly AS (
        INSERT INTO history_usage AS old SELECT * FROM used ON CONFLICT (hour, owner) {_ADDING})
    INSERT INTO history_totals AS old SELECT owner, sum(sandbox_s), sum(vcpu_s), sum(mib_s)
    FROM used GROUP BY owner ON CONFLICT (owner) {_ADDING}"""
_PUT_METERS = """INSERT INTO history_meters
    SELECT * FROM unnest($1::text[], $2::bigint[], $3::text[])
    ON CONFLICT (owner) DO UPDATE SET running = excluded.running, meter = excluded.meter"""
_ADD_RUNS = """INSERT INTO history_runs
    SELECT * FROM unnest($1::text[], $2::text[], $3::int[], $4::int[], $5::bigint[])"""
_ADD_ACTIVITY = """INSERT INTO history_activity AS old
    SELECT * FROM unnest($1::text[], $2::bigint[], $3::int[], $4::int[], $5::int[])
    ON CONFLICT (owner, slot)
    DO UPDATE SET peak = greatest(old.peak, excluded.peak), starts = old.starts + excluded.starts"""
_ADD_ENDS = """INSERT INTO history_ends AS old
    SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[])
    ON CONFLICT (owner, reason) DO UPDATE SET count = old.count + excluded.count"""


class _Run(NamedTuple):
    owner: str
    vcpus: int
    memory_mib: int
    since_ms: int


class _Meter(msgspec.Struct):
    """Each list has a figure for sandboxes, for vCPUs and for MiB."""

    sizes: list[int] = msgspec.field(default_factory=lambda: [0, 0, 0])
    credit: list[int] = msgspec.field(default_factory=lambda: [0, 0, 0])
    counted_ms: int = 0
    slot: int = 0  # The latest in which a run began or ended.


class Tally:
    """The runs and meters that one transaction changes. It must be saved."""

    def __init__(self, now: float, meters: Iterable[Sequence[str]]) -> None:
        self._now_ms = round(now * 1000)
        self._meters = collections.defaultdict(
            _Meter, {owner: msgspec.json.decode(text, type=_Meter) for owner, text in meters}
        )
        self._runs: dict[str, _Run] = {}
        self._used = collections.defaultdict[tuple[int, str], list[int]](lambda: [0, 0, 0])
        self._activity: dict[tuple[str, int], tuple[int, int, int]] = {}
        self._ends = collections.Counter[tuple[str, str]]()

    @classmethod
    async def load(cls, db: Connection, records: Sequence[EventRecord], now: float) -> "Tally":
        sql = "SELECT owner, meter FROM history_meters WHERE owner = ANY($1)"
        tally = cls(now, map(tuple, await db.fetch(sql, {each.owner for each in records})))
        sql = "DELETE FROM history_runs WHERE sandbox = ANY($1) RETURNING *"
        rows = await db.fetch(sql, {each.sandbox.id for each in records})
        tally._runs = {sandbox_id: _Run(*run) for sandbox_id, *run in rows}
        return tally

    def count(self, record: EventRecord) -> float | None:
        """Take note of an event, and return its `run_ended_at`, worked out if nobody saw that."""
        event, run = record.event, self._runs.get(record.sandbox.id)
        if event.kind == "killed":
            self._ends[record.owner, event.cause.reason] += 1
        if event.kind in ("created", "resumed"):
            self._stop(record, event.time)
            self._note_activity(record, starts=1)
            self._start(record)
        elif event.ends_run and run:
            last_counted_ms = max(self._meters[record.owner].counted_ms, run.since_ms)
            ended_at = event.run_ended_at or last_counted_ms / 1000
            self._note_activity(record, starts=0)
            self._stop(record, ended_at)
            return ended_at
        elif event.ends_run:
            return event.run_ended_at or event.run_started_at
        elif run and (run.vcpus, run.memory_mib) != (event.shape.vcpus, event.shape.memory_mib):
            self._stop(record, event.time)
            self._start(record)
        return event.run_ended_at

    def assume(self, record: EventRecord) -> None:
        """Count a sandbox from now on, unless it is counted already."""
        if record.sandbox.id not in self._runs:
            self._start(record)

    def count_until_now(self) -> None:
        for owner in self._meters:
            self._advance(owner, self._now_ms)

    async def save(self, db: Connection) -> None:
        await with_columns(db, _ADD_USE, self._use_less_credit())
        meters = [(owner, each.sizes[0], as_json(each)) for owner, each in self._meters.items()]
        await with_columns(db, _PUT_METERS, meters)
        await with_columns(db, _ADD_RUNS, [(key, *run) for key, run in self._runs.items()])
        await with_columns(db, _ADD_ACTIVITY, [key + row for key, row in self._activity.items()])
        await with_columns(db, _ADD_ENDS, [(*key, count) for key, count in self._ends.items()])

    def _start(self, record: EventRecord) -> None:
        shape, since_ms = record.event.shape, self._in_ms(record.event.time)
        self._runs[record.sandbox.id] = _Run(record.owner, shape.vcpus, shape.memory_mib, since_ms)
        self._resize(record.owner, (1, shape.vcpus, shape.memory_mib), since_ms)

    def _stop(self, record: EventRecord, moment: float) -> None:
        if run := self._runs.pop(record.sandbox.id, None):
            until_ms = max(self._in_ms(moment), run.since_ms)
            self._resize(run.owner, (-1, -run.vcpus, -run.memory_mib), until_ms)

    def _in_ms(self, moment: float) -> int:
        """A node whose clock is ahead must not have all its owner's sandboxes counted ahead."""
        return min(round(moment * 1000), self._now_ms)

    def _resize(self, owner: str, change: Sequence[int], since_ms: int) -> None:
        meter = self._meters[owner]
        self._advance(owner, since_ms)
        self._add_use(owner, change, since_ms, meter.counted_ms)
        meter.sizes = [size + more for size, more in zip(meter.sizes, change, strict=True)]

    def _advance(self, owner: str, until_ms: int) -> None:
        meter = self._meters[owner]
        if meter.sizes[0]:
            self._add_use(owner, meter.sizes, meter.counted_ms, until_ms)
        meter.counted_ms = max(meter.counted_ms, until_ms)

    def _add_use(self, owner: str, sizes: Sequence[int], since_ms: int, until_ms: int) -> None:
        while since_ms < until_ms:
            hour_ms = since_ms // _HOUR_MS * _HOUR_MS
            used, span_ms = self._used[hour_ms, owner], min(until_ms, hour_ms + _HOUR_MS) - since_ms
            for place, size in enumerate(sizes):
                used[place] += size * span_ms
            since_ms = hour_ms + _HOUR_MS

    def _use_less_credit(self) -> list[tuple[object, ...]]:
        rows: list[tuple[object, ...]] = []
        for (hour_ms, owner), used in sorted(self._used.items()):
            meter = self._meters[owner]
            due = [amount - credit for amount, credit in zip(used, meter.credit, strict=True)]
            meter.credit = [max(-amount, 0) for amount in due]
            if max(due) > 0:
                rows.append((hour_ms // 1000, owner, *(max(amount, 0) / 1000 for amount in due)))
        return rows

    def _note_activity(self, record: EventRecord, starts: int) -> None:
        meter = self._meters[record.owner]
        # A late event joins the latest slot, since the numbers of earlier ones did not include it.
        moment = self._in_ms(record.event.time) // 1000
        meter.slot = max(meter.slot, moment // SLOT_S * SLOT_S)
        key, running = (record.owner, meter.slot), meter.sizes[0]
        before, peak, earlier_starts = self._activity.get(key, (running, 0, 0))
        self._activity[key] = before, max(peak, running + starts), earlier_starts + starts


async def count_until(db: Connection, now: float) -> None:
    meters = await db.fetch("SELECT owner, meter FROM history_meters WHERE running > 0")
    tally = Tally(now, map(tuple, meters))
    tally.count_until_now()
    await tally.save(db)


async def forget_runs(db: Connection) -> None:
    await db.execute("DELETE FROM history_runs; DELETE FROM history_meters")
