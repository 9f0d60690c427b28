"""Routes that list sandboxes."""

import datetime
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import Place, cursor, take
from e2b_compat.control.views import listed_view, trouble_view
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import choice_parameter, list_parameter
from engine import Reference, Sandbox, SandboxRecord

_STATES = {"running", "paused"}


async def list_sandboxes(call: Call) -> Response:
    query = call.request.query_params
    states = list_parameter(call.request, "state") or _STATES
    if not states <= _STATES:
        raise ApiError(400, "state must be running, paused or both")
    ascending = choice_parameter(call.request, "order", "desc", "asc") == "asc"
    owned = call.services.engine.sandboxes.owned_by(
        call.team, cursor(call.request), ascending=ascending
    )
    records = _matching(call, owned, states)
    if "startedAfter" in query:
        earliest = _parse_time(query["startedAfter"])
        # Rounded as clients were shown it, so that a sandbox's own start time includes it.
        records = (record for record in records if round(record.started_at, 6) >= earliest)
    if query.get("template"):
        reference = Reference.parse(query["template"])
        if reference.tag:
            raise ApiError(400, "the template filter takes an id or a name, without a tag")
        template = call.services.engine.catalog.visible(call.team, reference)
        records = (record for record in records if template and record.template_id == template.id)
    chosen, headers = take(call.request, records, _place)
    return JsonResponse(_views(call, chosen), headers=headers)


async def list_running(call: Call) -> Response:
    owned = call.services.engine.sandboxes.owned_by(call.team)
    return JsonResponse(_views(call, _matching(call, owned, {"running"})))


def parse_metadata_filter(text: str) -> dict[str, str]:
    """Clients encode each key and value, then the joined pairs, before the query's own encoding."""
    pairs = [pair.split("=") for pair in unquote(text).split("&")] if text else []
    if any(len(pair) != 2 for pair in pairs):
        raise ApiError(400, "the metadata filter must be key=value pairs joined by &")
    return {unquote(key): unquote(value) for key, value in pairs}


def _matching(call: Call, owned: Iterator[Sandbox], states: set[str]) -> Iterator[SandboxRecord]:
    wanted = parse_metadata_filter(call.request.query_params.get("metadata", "")).items()
    return (
        each.record
        for each in owned
        if ("paused" if each.paused else "running") in states
        and wanted <= each.record.options.metadata.items()
    )


def _views(call: Call, records: Iterable[SandboxRecord]) -> list[dict[str, object]]:
    return [listed_view(each) | trouble_view(call.services, each) for each in records]


def _place(record: SandboxRecord) -> Place:
    return record.started_at, record.id


def _parse_time(text: str) -> float:
    try:
        moment = datetime.datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    except (ValueError, OverflowError):
        raise ApiError(400, "startedAfter must be an RFC 3339 time") from None
