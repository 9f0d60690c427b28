"""Routes that list sandboxes."""

from collections.abc import AsyncIterator
from urllib.parse import unquote

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import MAX_PAGE, Place, cursor, page_size, take
from e2b_compat.control.views import status_view
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import choice_parameter, list_parameter, parse_time
from engine import (
    EngineApi,
    Reference,
    SandboxQuery,
    SandboxStatus,
    TemplateMissing,
)

_STATES = {"running", "paused"}


async def list_sandboxes(call: Call) -> Response:
    request, parameters = call.request, call.request.query_params
    states = list_parameter(request, "state") or _STATES
    if not states <= _STATES:
        raise ApiError(400, "state must be running, paused or both")
    since = parameters.get("startedAfter")
    query = SandboxQuery(
        paused=None if states == _STATES else "paused" in states,
        ascending=choice_parameter(request, "order", "desc", "asc") == "asc",
        metadata=parse_metadata_filter(parameters.get("metadata", "")),
        started_since=None if since is None else parse_time(since, "startedAfter"),
        template_id=await _template_id(call, parameters.get("template", "")),
    )
    found = await call.engine.page(call.team, query, cursor(request), page_size(request) + 1)
    chosen, headers = take(request, found, _place)
    if "running" in states:
        running = await call.engine.count_running(call.team, query)
        headers = (headers or {}) | {"X-Total-Running": str(running)}
    return JsonResponse(list(map(status_view, chosen)), headers=headers)


async def list_running(call: Call) -> Response:
    metadata = parse_metadata_filter(call.request.query_params.get("metadata", ""))
    found = every_match(call.engine, call.team, SandboxQuery(paused=False, metadata=metadata))
    return JsonResponse([status_view(each) async for each in found])


async def every_match(
    engine: EngineApi, team: str, query: SandboxQuery
) -> AsyncIterator[SandboxStatus]:
    """Yield the sandboxes of every page."""
    after = None
    while True:
        found = await engine.page(team, query, after, MAX_PAGE)
        for status in found:
            yield status
        if len(found) < MAX_PAGE:
            return
        after = _place(found[-1])


def parse_metadata_filter(text: str) -> dict[str, str]:
    """Decode a filter. Clients encode each key and value, and then the joined pairs again."""
    pairs = [pair.split("=") for pair in unquote(text).split("&")] if text else []
    if any(len(pair) != 2 for pair in pairs):
        raise ApiError(400, "the metadata filter must be key=value pairs joined by &")
    return {unquote(key): unquote(value) for key, value in pairs}


async def _template_id(call: Call, name: str) -> str | None:
    if not name:
        return None
    if Reference.parse(name).tag:
        raise ApiError(400, "the template filter takes an id or a name, without a tag")
    try:
        return (await call.engine.template(call.team, name)).id
    except TemplateMissing:
        return ""  # No sandbox matches this.


def _place(status: SandboxStatus) -> Place:
    return status.record.started_at, status.record.id
