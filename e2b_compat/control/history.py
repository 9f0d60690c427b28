"""Routes for what happened to sandboxes, including those that have ended."""

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.listing import parse_metadata_filter
from e2b_compat.control.paging import MAX_PAGE, cursor, page_size, take
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.requests import flag_parameter, int_parameter, list_parameter
from e2b_compat.services.event_views import event_kinds, listed_event_view
from e2b_compat.timestamps import timestamp_or_none
from engine import EventQuery, LifecycleEvent, Process, SandboxHistory

View = dict[str, object]


async def team_events(call: Call) -> Response:
    return await _events(call, None)


async def sandbox_events(call: Call) -> Response:
    return await _events(call, call.sandbox_id)


async def latest_run(call: Call) -> Response:
    history = await call.engine.history(call.team, call.sandbox_id)
    view = _identity(history) | {
        "startedAt": timestamp(history.latest.run_started_at),
        "stoppedAt": timestamp_or_none(history.latest.run_ended_at),
        "domain": call.services.domain,
        # A sandbox's record goes when its history does.
        "retentionExpired": False,
        "eventsRetentionExpired": False,
    }
    return JsonResponse(view)


async def list_ended(call: Call) -> Response:
    request = call.request
    metadata = parse_metadata_filter(request.query_params.get("metadata", ""))
    found = await call.engine.ended(call.team, metadata, cursor(request), page_size(request) + 1)
    chosen, headers = take(request, found, lambda each: (each.latest.time, each.sandbox.id))
    return JsonResponse(list(map(summary_view, chosen)), headers=headers)


async def describe(call: Call) -> Response:
    engine, names = call.engine, (call.team, call.sandbox_id)
    history = await engine.history(*names)
    await call.services.notes.flush()
    events = await engine.lifecycle_events(call.team, EventQuery(call.sandbox_id), MAX_PAGE)
    samples, logs = await engine.samples(*names), await engine.logs(*names)
    view = summary_view(history) | {
        "peakMemUsed": max((each.memory_used for each in samples), default=None),
        "trimmed": bool(history.trimmed),
        "events": [event_view(each.event) for each in reversed(events)],
        "processes": list(map(process_view, await engine.processes(*names))),
        "warnings": [
            {"timestamp": timestamp(each.time), "message": each.message}
            for each in logs
            if each.level != "info"
        ],
    }
    return JsonResponse(view)


async def _events(call: Call, sandbox_id: str | None) -> Response:
    request = call.request
    query = EventQuery(
        sandbox_id,
        event_kinds(list_parameter(request, "types")),
        ascending=flag_parameter(request, "orderAsc"),
        offset=int_parameter(request, "offset", 0, 0, 2**31 - 1),
    )
    limit = int_parameter(request, "limit", 10, 1, MAX_PAGE)
    found = await call.engine.lifecycle_events(call.team, query, limit)
    return JsonResponse(list(map(listed_event_view, found)))


def _identity(history: SandboxHistory) -> View:
    sandbox, shape = history.sandbox, history.latest.shape
    view: View = {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template_id,
        "cpuCount": shape.vcpus,
        "memoryMB": shape.memory_mib,
        "diskSizeMB": sandbox.disk_mib,
    }
    return view | ({"alias": sandbox.template_name} if sandbox.template_name else {})


def summary_view(history: SandboxHistory) -> View:
    created, latest = history.created, history.latest
    view = _identity(history) | {
        "metadata": history.sandbox.metadata,
        "createdAt": created and timestamp(created.time),
        "createdBy": (created and created.cause.by) or None,
    }
    if latest.kind != "killed":
        return view | {"state": "paused" if latest.run_ended_at else "running"}
    return view | {
        "state": "ended",
        "endedAt": timestamp(latest.time),
        "endReason": latest.cause.reason,
        "endDetail": latest.cause.detail or None,
        "endedBy": latest.cause.by or None,
    }


def event_view(event: LifecycleEvent) -> View:
    timeout = event.deadline and f"a timeout at {timestamp(event.deadline)}"
    return {
        "timestamp": timestamp(event.time),
        "event": event.kind,
        "reason": event.cause.reason,
        "by": event.cause.by or None,
        "detail": event.cause.detail or timeout,
    }


def process_view(process: Process) -> View:
    start, end = process
    return {
        "pid": start.pid,
        "user": start.user,
        "command": start.command,
        "startedAt": timestamp(start.time),
        "endedAt": end and timestamp(end.time),
        "exitCode": end and end.code,
        "signal": end and end.signal,
        "timedOut": bool(end and end.timed_out),
        "outOfMemory": bool(end and end.out_of_memory),
    }
