"""Routes for a template's tags."""

from typing import Annotated

import msgspec
from msgspec import Meta
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.http.bodies import JsonResponse, timestamp
from engine import checked_tags

_Tags = Annotated[list[str], Meta(min_length=1)]


class AssignTags(msgspec.Struct):
    target: str
    tags: _Tags


class RemoveTags(msgspec.Struct):
    name: str
    tags: _Tags


async def assign(call: Call) -> Response:
    body = call.body(AssignTags)
    tags = checked_tags(body.tags)
    build_id = await call.engine.assign_tags(call.team, body.target, tags)
    return JsonResponse({"tags": tags, "buildID": build_id}, 201)


async def remove(call: Call) -> Response:
    body = call.body(RemoveTags)
    await call.engine.remove_tags(call.team, body.name, body.tags)
    return Response(status_code=204)


async def list_tags(call: Call) -> Response:
    return JsonResponse(
        [
            {"tag": tag, "buildID": build.id, "createdAt": timestamp(build.tagged_at)}
            for tag, build in sorted((await call.load_template()).builds.items())
        ]
    )


async def count(call: Call) -> Response:
    return JsonResponse({"total": len((await call.load_template()).builds)})


async def exists(call: Call) -> Response:
    builds = (await call.load_template()).builds
    [tag] = checked_tags([call.request.query_params.get("tag", "")])
    return JsonResponse({"exists": tag in builds, "normalizedTag": tag})
