"""Fills a history with made-up events, for the benchmark."""

import functools
import itertools
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from engine.history import writing
from engine.history.database import HistoryDatabase
from engine.records import EventKind, EventRecord, LifecycleEvent, SandboxSummary, Shape, new_id

_LIFE: tuple[EventKind, ...] = ("created", "updated", "paused", "resumed", "killed")
_SPAN_S, _BATCH = 86400, 10_000


async def add_made_up_events(path: Path, owner: str, count: int, own_count: int) -> str:
    """Add a day's events to a history that no server has open, and return one sandbox's id.

    That sandbox has `own_count` events, spread evenly among the rest. The others have five each.
    """

    def new_sandbox() -> SandboxSummary:
        return SandboxSummary(new_id("i"), "base", "base", "", 1, {"app": "bench"})

    def events() -> Iterator[EventRecord]:
        others = ((each, kind) for each in iter(new_sandbox, None) for kind in _LIFE)
        for number in range(count):
            sandbox, kind = next(others) if number % (count // own_count) else (chosen, _LIFE[1])
            moment, ends_run = began + number / count * _SPAN_S, kind in ("paused", "killed")
            event = LifecycleEvent(
                time=moment,
                kind=kind,
                shape=Shape(2, 512),
                run_started_at=moment,
                run_ended_at=moment if ends_run else None,
                ends_run=ends_run,
            )
            yield EventRecord(str(uuid.uuid4()), owner, sandbox, event)

    chosen, began, made = new_sandbox(), time.time() - _SPAN_S, events()
    database = await HistoryDatabase.open(path)
    try:
        while batch := list(itertools.islice(made, _BATCH)):
            await database.write(functools.partial(writing.add_events, records=batch))
    finally:
        await database.close()
    return chosen.id
