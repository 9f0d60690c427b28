"""Lifecycle events as E2B's API lists them and as its webhooks deliver them."""

import typing
import uuid
from collections.abc import Iterable

from e2b_compat.services.teams import team_id
from e2b_compat.timestamps import timestamp
from engine import EventKind, EventRecord, InvalidRequest

_PREFIX = "sandbox.lifecycle."
_KINDS: dict[str, EventKind] = {_PREFIX + kind: kind for kind in typing.get_args(EventKind)}
# The other kinds only lose their last letter.
_LABELS = {"killed": "kill", "checkpointed": "checkpoint"}


def event_type(kind: str) -> str:
    return _PREFIX + kind


def event_kinds(types: Iterable[str]) -> tuple[EventKind, ...]:
    try:
        return tuple(_KINDS[each] for each in dict.fromkeys(types))
    except KeyError as error:
        raise InvalidRequest(
            f"unknown event type {error.args[0][:100]!r}; there are {', '.join(_KINDS)}"
        ) from None


def delivered_view(record: EventRecord) -> dict[str, object]:
    event, sandbox = record.event, record.sandbox
    run = uuid.uuid5(uuid.NAMESPACE_OID, f"{sandbox.id} {event.run_started_at!r}")
    return {
        "id": record.id,
        "version": "v2",
        "type": event_type(event.kind),
        "timestamp": timestamp(event.time),
        "event_category": "lifecycle",
        "event_label": _LABELS.get(event.kind, event.kind[:-1]),
        "event_data": _data(record),
        "sandbox_id": sandbox.id,
        "sandbox_execution_id": str(run),
        "sandbox_template_id": sandbox.template_id,
        "sandbox_build_id": sandbox.build_id,
        "sandbox_team_id": team_id(record.owner),
    }


def listed_event_view(record: EventRecord) -> dict[str, object]:
    """Return the same fields in camelCase. Those inside the data keep their names."""
    return {_camel(name): value for name, value in delivered_view(record).items()}


def _data(record: EventRecord) -> dict[str, object]:
    event = record.event
    data: dict[str, object] = {"sandbox_metadata": record.sandbox.metadata}
    if event.deadline is not None:
        data["set_timeout"] = timestamp(event.deadline)
    if event.kind == "killed":
        data["kill_reason"] = event.cause.reason
    if event.kind in ("killed", "paused"):
        # The run of a sandbox that is killed while paused was reported at the pause.
        ran_s = (event.run_ended_at or 0) - event.run_started_at if event.ends_run else 0
        data["execution"] = {
            "started_at": timestamp(event.run_started_at),
            "vcpu_count": event.shape.vcpus,
            "memory_mb": event.shape.memory_mib,
            "execution_time": max(0, round(ran_s * 1000)),
        }
    return data


def _camel(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(each.capitalize() for each in others)
