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
from engine import DEFAULT_SHAPE, BuildEntry, Ceiling, EngineError, JobRecord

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
    record = await engine.builds.request(
        call.team,
        body.name or body.alias or "",
        body.tags or [],
        DEFAULT_SHAPE.resized(body.cpu_count, body.memory_mb),
        Ceiling(body.max_cpu_count, body.max_memory_mb),
        body.min_free_disk_mb or 0,
    )
    template = engine.catalog.get(call.team, record.template_id)
    return JsonResponse(names_view(template) | {"buildID": record.id, "tags": record.tags}, 202)


async def start(call: Call) -> Response:
    record, builds = _record(call), call.services.engine.builds
    try:
        plan = call.body(StartBuild).plan()
    except (ApiError, EngineError) as error:
        builds.abandon(record, str(error))
        raise
    builds.start(record, plan, call.request.headers.get("idempotency-key"))
    return Response(status_code=202)


async def status(call: Call) -> Response:
    record = _record(call)  # First, so that a finished build's log is whole.
    entries = await _entries(call, record)
    offset = int_parameter(call.request, "logsOffset", 0)
    view: dict[str, object] = {
        "templateID": record.template_id,
        "buildID": record.id,
        "status": record.status,
        "logs": [],
        "logEntries": _views(entries[offset : offset + _limit(call)]),
    }
    if record.error:
        own = [each for each in entries[-_REASON_ENTRIES:] if each.step == record.failed_step]
        reason = {"message": record.error, "step": record.failed_step, "logEntries": _views(own)}
        view["reason"] = reason
    return JsonResponse(view)


async def logs(call: Call) -> Response:
    entries = await _entries(call, _record(call))
    if choice_parameter(call.request, "direction", "forward", "backward") == "forward":
        first_ms = int_parameter(call.request, "cursor", 0)
        chosen = [each for each in entries if int(each.time * 1000) >= first_ms]
    else:
        last_ms = int_parameter(call.request, "cursor", 2**62)
        chosen = [each for each in reversed(entries) if int(each.time * 1000) <= last_ms]
    return JsonResponse({"logs": _views(chosen[: _limit(call)])})


def _record(call: Call) -> JobRecord:
    """By the build alone, since a template whose first build failed is gone."""
    return call.services.engine.builds.get(call.team, call.path_parameter("build"))


async def _entries(call: Call, record: JobRecord) -> Sequence[BuildEntry]:
    levels = levels_parameter(call.request)
    entries = await call.services.engine.builds.log(record)
    return [each for each in entries if each.level in levels] if "debug" not in levels else entries


def _limit(call: Call) -> int:
    return int_parameter(call.request, "limit", MAX_PAGE, 0, MAX_PAGE)


def _views(entries: Sequence[BuildEntry]) -> list[dict[str, str]]:
    return [
        {"timestamp": timestamp(moment), "level": level, "step": step, "message": message}
        for moment, level, step, message in entries
    ]
