"""Routes for a sandbox's metrics and logs, and for what a team's clients found missing."""

import json

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import (
    choice_parameter,
    int_parameter,
    levels_parameter,
    list_parameter,
)
from engine import LogEntry, Sample

_MAX_LOGS = 1000
_FAR_FUTURE = 2**62


async def metrics(call: Call) -> Response:
    start = int_parameter(call.request, "start", 0)
    end = int_parameter(call.request, "end", _FAR_FUTURE)
    if start > end:
        raise ApiError(400, "start must not be after end")
    samples = await call.engine.samples(call.team, call.sandbox_id)
    samples = [each for each in samples if start <= int(each.time) <= end]
    return JsonResponse([metric_view(sample) for sample in samples])


async def latest_metrics(call: Call) -> Response:
    wanted = list(list_parameter(call.request, "sandbox_ids"))
    samples = await call.engine.latest_samples(call.team, wanted)
    latest = {sandbox_id: metric_view(sample) for sandbox_id, sample in samples.items()}
    return JsonResponse({"sandboxes": latest})


async def old_logs(call: Call) -> Response:
    start_ms = int_parameter(call.request, "start", 0)
    limit = int_parameter(call.request, "limit", _MAX_LOGS)
    entries = [entry for entry in await _log_of(call) if entry.time * 1000 >= start_ms][:limit]
    lines = [{"timestamp": timestamp(entry.time), "line": _line(entry)} for entry in entries]
    return JsonResponse({"logs": lines, "logEntries": [_log_entry(entry) for entry in entries]})


async def logs(call: Call) -> Response:
    request = call.request
    forward = choice_parameter(request, "direction", "forward", "backward") == "forward"
    cursor_ms = int_parameter(request, "cursor", 0 if forward else _FAR_FUTURE)
    levels = levels_parameter(request)
    search = request.query_params.get("search", "")
    entries = [
        entry
        for entry in await _log_of(call)
        if (int(entry.time * 1000) >= cursor_ms if forward else int(entry.time * 1000) <= cursor_ms)
        and entry.level in levels
        and search in entry.message
    ]
    chosen = entries[:: 1 if forward else -1][
        : int_parameter(request, "limit", _MAX_LOGS, 0, _MAX_LOGS)
    ]
    return JsonResponse({"logs": [_log_entry(entry) for entry in chosen]})


async def gaps(call: Call) -> Response:
    counts = await call.services.gaps.of_team(call.team)
    return JsonResponse([{**gap._asdict(), "count": count} for gap, count in counts.items()])


async def _log_of(call: Call) -> list[LogEntry]:
    await call.services.notes.flush()
    return await call.engine.logs(call.team, call.sandbox_id)


def metric_view(sample: Sample) -> dict[str, object]:
    return {
        "timestamp": timestamp(int(sample.time)),
        "timestampUnix": int(sample.time),
        "cpuCount": sample.vcpus,
        "cpuUsedPct": round(sample.cpu_percent, 2),
        "memUsed": sample.memory_used,
        "memTotal": sample.memory_total,
        "memCache": sample.memory_cached,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    }


def _line(entry: LogEntry) -> str:
    """Write an entry as JSON, which is how E2B's command line reads each line."""
    return json.dumps({"level": entry.level, "logger": "sandbox", "message": entry.message})


def _log_entry(entry: LogEntry) -> dict[str, object]:
    return {
        "timestamp": timestamp(entry.time),
        "level": entry.level,
        "message": entry.message,
        "fields": {},
    }
