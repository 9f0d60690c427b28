"""Routes for where a template's tags have pointed."""

import collections
import uuid
from collections.abc import Callable

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import MAX_PAGE, Place, decode_cursor, encode_cursor
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.requests import choice_parameter, int_parameter
from engine import TagAssignment, checked_tags

_View = Callable[[TagAssignment], dict[str, object]]


async def groups(call: Call) -> Response:
    request = call.request
    most = int_parameter(request, "assignmentLimit", 6, 1, MAX_PAGE)
    order = choice_parameter(request, "sort", "latest_desc", "latest_asc", "name_asc", "name_desc")
    search = request.query_params.get("search", "").strip().lower()
    history, view = await _history(call)
    by_tag = collections.defaultdict[str, list[TagAssignment]](list)
    for each in history:
        if search in each.tag:
            by_tag[each.tag].append(each)
    by_time = order.startswith("latest")
    places = [(some[0].tagged_at if by_time else 0, tag) for tag, some in by_tag.items()]
    chosen, following = _page(
        places,
        request.query_params.get("tagsCursor"),
        int_parameter(request, "tagsLimit", 25, 1, MAX_PAGE),
        descending=order.endswith("desc"),
    )
    tags = [
        {
            "tag": tag,
            "assignments": list(map(view, by_tag[tag][:most])),
            "hasMore": len(by_tag[tag]) > most,
        }
        for _, tag in chosen
    ]
    return JsonResponse({"tags": tags, "nextCursor": following})


async def assignments(call: Call) -> Response:
    history, view = await _history(call)
    [tag] = checked_tags([call.path_parameter("tag")])
    found = {(each.tagged_at, each.build_id): each for each in history if each.tag == tag}
    limit = int_parameter(call.request, "limit", 50, 1, MAX_PAGE)
    token = call.request.query_params.get("cursor")
    chosen, following = _page(list(found), token, limit, descending=True)
    return JsonResponse({"data": [view(found[each]) for each in chosen], "nextCursor": following})


async def _history(call: Call) -> tuple[list[TagAssignment], _View]:
    def view(each: TagAssignment) -> dict[str, object]:
        name = f"{template.id} {each.tag} {each.build_id} {each.tagged_at!r}"
        return {
            "assignmentId": str(uuid.uuid5(uuid.NAMESPACE_OID, name)),
            "buildId": each.build_id,
            "assignedAt": timestamp(each.tagged_at),
            "buildCreatedAt": timestamp(requested.get(each.build_id, each.built_at)),
            "buildFinishedAt": timestamp(each.built_at),
        }

    template = await call.load_template()
    requested = {
        job.id: job.created_at for job in (await call.engine.build_history(call.team)).jobs
    }
    return await call.engine.tag_history(call.team, template.id), view


def _page(
    places: list[Place], token: str | None, limit: int, *, descending: bool
) -> tuple[list[Place], str | None]:
    """Return the places of one page, and the cursor of the next."""
    if token:
        after = decode_cursor(token)
        places = [each for each in places if (each < after if descending else each > after)]
    chosen = sorted(places, reverse=descending)[:limit]
    return chosen, encode_cursor(chosen[-1]) if len(places) > limit else None
