"""Counts how long each owner's sandboxes run, and how many at once. All calls here block.

Time is added to the totals as it passes, so they never fall, and a sandbox that is lost while the
server is down is counted only until the server last saw it.
"""

import collections
from collections.abc import Iterable
from sqlite3 import Connection
from typing import Literal, NamedTuple

from engine.records import LifecycleEvent

SLOT_S = 5
_HOUR_S = 3600
_ADDING = """ON CONFLICT DO UPDATE SET sandbox_s = sandbox_s + excluded.sandbox_s,
    vcpu_s = vcpu_s + excluded.vcpu_s, mib_s = mib_s + excluded.mib_s"""
Period = Literal["hour", "day", "month", "all"]
_PERIODS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m", "all": "all"}


class Use(NamedTuple):
    """Seconds of running, and the same multiplied by the vCPUs and by the MiB of memory."""

    sandbox_s: float = 0
    vcpu_s: float = 0
    mib_s: float = 0


class PeriodUse(NamedTuple):
    period: str
    owner: str
    use: Use


class Totals(NamedTuple):
    use: Use
    ends: dict[str, int]  # By reason.


class Activity(NamedTuple):
    time: int
    most_running: int
    starts: int


def begin_run(db: Connection, key: int, owner: str, event: LifecycleEvent) -> None:
    running = _running(db, owner)
    known = _stop_counting(db, key, event.time) is not None
    _count_from(db, key, owner, event)
    _note_activity(db, owner, event.time, running - known, starts=1)


def resize_run(db: Connection, key: int, owner: str, event: LifecycleEvent) -> None:
    other = "SELECT 1 FROM runs WHERE sandbox = ? AND (vcpus, memory_mib) != (?, ?)"
    if db.execute(other, (key, event.shape.vcpus, event.shape.memory_mib)).fetchone():
        _stop_counting(db, key, event.time)
        _count_from(db, key, owner, event)


def end_run(db: Connection, key: int, owner: str, event: LifecycleEvent) -> float:
    """Return when the run ended, or if nobody saw that, when it was last seen."""
    running = _running(db, owner)
    last_seen = _stop_counting(db, key, event.run_ended_at or 0)
    if last_seen is not None:
        _note_activity(db, owner, event.time, running, starts=0)
    return event.run_ended_at or last_seen or event.run_started_at


def assume_run(db: Connection, key: int, owner: str, event: LifecycleEvent) -> None:
    """Count a sandbox from now on, unless it is counted already."""
    if not db.execute("SELECT 1 FROM runs WHERE sandbox = ?", (key,)).fetchone():
        _count_from(db, key, owner, event)


def forget_runs(db: Connection) -> None:
    db.execute("DELETE FROM runs")


def count_end(db: Connection, owner: str, reason: str) -> None:
    sql = "INSERT INTO ends VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET count = count + 1"
    db.execute(sql, (owner, reason))


def count_until(db: Connection, now: float) -> None:
    sql = """SELECT owner, count(*), sum(vcpus), sum(memory_mib), counted_until FROM runs
        GROUP BY owner, counted_until"""
    _add_use(db, db.execute(sql).fetchall(), now)
    db.execute("UPDATE runs SET counted_until = ?1 WHERE counted_until < ?1", (now,))


def use_by_period(db: Connection, since: int, until: int, period: Period) -> list[PeriodUse]:
    sql = """SELECT strftime(?, hour, 'unixepoch') AS period, owner, sum(sandbox_s), sum(vcpu_s),
        sum(mib_s) FROM usage WHERE hour >= ? AND hour < ? GROUP BY period, owner ORDER BY 1, 2"""
    rows = db.execute(sql, (_PERIODS[period], since, until))
    return [PeriodUse(name, owner, Use(*use)) for name, owner, *use in rows]


def totals(db: Connection, owners: Iterable[str]) -> dict[str, Totals]:
    uses = {owner: Use(*use) for owner, *use in db.execute("SELECT * FROM totals")}
    ends = collections.defaultdict[str, dict[str, int]](dict)
    for owner, reason, count in db.execute("SELECT * FROM ends"):
        ends[owner][reason] = count
    return {owner: Totals(uses.get(owner, Use()), ends[owner]) for owner in owners}


def activity(db: Connection, owner: str, start: int, steps: int, step_s: int) -> list[Activity]:
    """Return one item for each step. `start` and `step_s` are multiples of `SLOT_S`."""
    end = start + steps * step_s
    # Where nothing changed, as many sandboxes ran as just before the next change.
    later = "SELECT running_before FROM activity WHERE owner = ? AND slot >= ? ORDER BY slot"
    [running] = db.execute(later, (owner, end)).fetchone() or [_running(db, owner)]
    sql = """SELECT (slot - ?2) / ?4, max(peak), sum(starts), min(slot) FROM activity
        WHERE owner = ?1 AND slot >= ?2 AND slot < ?3 GROUP BY 1"""
    sql = f"""WITH steps (step, peak, starts, first) AS ({sql})
        SELECT step, steps.peak, steps.starts, running_before
        FROM steps JOIN activity ON owner = ?1 AND slot = first"""
    rows = db.execute(sql, (owner, start, end, step_s))
    return fill_steps(rows, running, start, steps, step_s)


def fill_steps(
    rows: Iterable[Iterable[int]], running: int, start: int, steps: int, step_s: int
) -> list[Activity]:
    """Add the steps in which nothing changed. `running` is the number after the last step.

    A row holds a step's index, its peak, its starts, and how many ran before it.
    """
    changes = {step: rest for step, *rest in rows}
    found = []
    for step in reversed(range(steps)):
        peak, starts, running = changes.get(step, (running, 0, running))
        found.append(Activity(start + step * step_s, peak, starts))
    return found[::-1]


def _running(db: Connection, owner: str) -> int:
    return int(db.execute("SELECT count(*) FROM runs WHERE owner = ?", (owner,)).fetchone()[0])


def _count_from(db: Connection, key: int, owner: str, event: LifecycleEvent) -> None:
    row = key, owner, event.shape.vcpus, event.shape.memory_mib, event.time
    db.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", row)


def _stop_counting(db: Connection, key: int, moment: float) -> float | None:
    """Count a run up to `moment`, and return until when it had been counted before."""
    sql = "DELETE FROM runs WHERE sandbox = ? RETURNING owner, 1, vcpus, memory_mib, counted_until"
    rows = db.execute(sql, (key,)).fetchall()
    _add_use(db, rows, moment)
    return rows[0][-1] if rows else None


def _add_use(db: Connection, runs: list[tuple[str, int, int, int, float]], until: float) -> None:
    for owner, *sizes, since in runs:
        while since < until:
            hour = int(since // _HOUR_S) * _HOUR_S
            use = [size * (min(until, hour + _HOUR_S) - since) for size in sizes]
            db.execute(f"INSERT INTO usage VALUES (?, ?, ?, ?, ?) {_ADDING}", (hour, owner, *use))
            db.execute(f"INSERT INTO totals VALUES (?, ?, ?, ?) {_ADDING}", (owner, *use))
            since = hour + _HOUR_S


def _note_activity(db: Connection, owner: str, moment: float, running: int, starts: int) -> None:
    db.execute(
        """INSERT INTO activity VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET peak = max(peak, excluded.peak), starts = starts + excluded.starts""",
        (owner, int(moment // SLOT_S) * SLOT_S, running, running + starts, starts),
    )
