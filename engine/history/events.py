"""Describes a change of a sandbox's record as an event."""

import time
import uuid
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from engine.records import (
    REQUEST,
    Cause,
    EventKind,
    EventRecord,
    LifecycleEvent,
    SandboxRecord,
    SandboxSummary,
    State,
)

EventNumber = Annotated[int, Meta(ge=0, le=2**62)]


class SandboxHistory(NamedTuple):
    sandbox: SandboxSummary
    created: LifecycleEvent | None  # None if the sandbox is older than the history.
    latest: LifecycleEvent  # Its end, or else an event that gives its present state.
    trimmed: int = 0  # Has the bit `1 << kind` for each `EntryKind` that lost entries to a limit.


class EventQuery(msgspec.Struct, frozen=True):
    """Selects events by every field that is set, newest first by default."""

    sandbox_id: str | None = None
    kinds: tuple[EventKind, ...] = ()
    ascending: bool = False
    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    after_number: EventNumber = 0


def describe(
    record: SandboxRecord, kind: EventKind, cause: Cause = REQUEST, *, new_timeout: bool = False
) -> EventRecord:
    """Return the event that leads to `record`, or for `killed`, that removes it."""
    now, running = time.time(), record.state is State.RUNNING
    ends_run = kind == "paused" or (kind == "killed" and running)
    event = LifecycleEvent(
        time=now,
        kind=kind,
        cause=cause,
        shape=record.shape,
        run_started_at=record.running_since or record.started_at,
        run_ended_at=None if running and not ends_run else record.paused_at or now,
        ends_run=ends_run,
        deadline=record.deadline if new_timeout else None,
    )
    summary = SandboxSummary(
        record.id,
        record.template_id,
        record.template_name,
        record.build_id,
        record.disk_mib,
        record.options.metadata,
    )
    return EventRecord(str(uuid.uuid4()), record.owner, summary, event)
