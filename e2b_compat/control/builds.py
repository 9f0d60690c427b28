"""Routes that register, start and follow a build."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, field
from starlette.responses import Response

from e2b_compat.control.build_plan import StartBuild
from e2b_compat.control.call import Call
from e2b_compat.control.paging import MAX_PAGE
from e2b_compat.control.template_views import names_view
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import choice_parameter, int_parameter, levels_parameter
from engine import BuildEntry, Ceiling, EngineError, JobRecord, LogQuery

MAX_FREE_DISK_MIB = 1024 * 1024
_REASON_ENTRIES = 20


class NewBuild(msgspec.Struct, rename="camel"):
    name: str | None = None
    alias: str | None = None
    tags: list[str] | None = None
    team: str | None = field(name="teamID", default=None)  # The key decides.
    cpu_count: int | None = None
    max_cpu_count: int | None = None
    memory_mb: int | None = field(name="memoryMB", default=None)
    max_memory_mb: int | None = field(name="maxMemoryMB", default=None)
    min_free_disk_mb: Annotated[int, Meta(ge=0, le=MAX_FREE_DISK_MIB)] | None = None


async def request(call: Call) -> Response:
    body, engine = call.body(NewBuild), call.services.engine
    record = await engine.request_build(
        call.team,
        body.name or body.alias or "",
        body.tags or [],
        body.cpu_count,
        body.memory_mb,
        Ceiling(body.max_cpu_count, body.max_memory_mb),
        body.min_free_disk_mb or 0,
    )
    template = await engine.template(call.team, record.template_id)
    return JsonResponse(names_view(template) | {"buildID": record.id, "tags": record.tags}, 202)


async def start(call: Call) -> Response:
    record, key = await _record(call), call.request.headers.get("idempotency-key")
    try:
        plan = call.body(StartBuild).plan()
    except (ApiError, EngineError) as error:
        await call.engine.abandon_build(call.team, record.id, str(error))
        raise
    await call.engine.start_build(call.team, record.id, plan, key)
    return Response(status_code=202)


async def status(call: Call) -> Response:
    record = await _record(call)  # First, so that a finished build's log is whole.
    levels, offset = levels_parameter(call.request), int_parameter(call.request, "logsOffset", 0)
    entries = await _entries(call, LogQuery(levels, _limit(call), offset))
    view: dict[str, object] = {
        "templateID": record.template_id,
        "buildID": record.id,
        "status": record.status,
        "logs": [],
        "logEntries": _views(entries),
    }
    if record.error:
        last = await _entries(call, LogQuery(levels, _REASON_ENTRIES, backward=True))
        own = [each for each in reversed(last) if each.step == record.failed_step]
        reason = {"message": record.error, "step": record.failed_step, "logEntries": _views(own)}
        view["reason"] = reason
    return JsonResponse(view)


async def logs(call: Call) -> Response:
    levels, limit = levels_parameter(call.request), _limit(call)
    if choice_parameter(call.request, "direction", "forward", "backward") == "forward":
        query = LogQuery(levels, limit, first_ms=int_parameter(call.request, "cursor", 0))
    else:
        last_ms = int_parameter(call.request, "cursor", 2**62)
        query = LogQuery(levels, limit, last_ms=last_ms, backward=True)
    return JsonResponse({"logs": _views(await _entries(call, query))})


async def _record(call: Call) -> JobRecord:
    """Find a build by its id alone, since a template whose first build failed is gone."""
    return await call.engine.build(call.team, call.path_parameter("build"))


async def _entries(call: Call, query: LogQuery) -> list[BuildEntry]:
    return await call.engine.build_log(call.team, call.path_parameter("build"), query)


def _limit(call: Call) -> int:
    return int_parameter(call.request, "limit", MAX_PAGE, 0, MAX_PAGE)


def _views(entries: Sequence[BuildEntry]) -> list[dict[str, str]]:
    return [
        {"timestamp": timestamp(moment), "level": level, "step": step, "message": message}
        for moment, level, step, message in entries
    ]
