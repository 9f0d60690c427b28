"""Routes for snapshots, which E2B's API treats as templates."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import Place, page
from e2b_compat.control.views import snapshot_view
from e2b_compat.http.bodies import JsonResponse
from engine import Reference, Tagged


class NewSnapshot(msgspec.Struct):
    name: str | None = None
    memory: bool | None = None


class Rollback(msgspec.Struct):
    snapshot: str = msgspec.field(name="snapshotID")


async def create(call: Call) -> Response:
    body, sandboxes = call.body(NewSnapshot), call.services.engine.sandboxes
    snapshot = await sandboxes.snapshot(call.sandbox(), body.name, memory=body.memory is not False)
    return JsonResponse(snapshot_view(snapshot), 201)


async def list_snapshots(call: Call) -> Response:
    catalog, query = call.services.engine.catalog, call.request.query_params
    snapshots = catalog.snapshots(call.team)
    if source := query.get("sandboxID", "").partition("-")[0]:
        snapshots = [each for each in snapshots if each.build.source_sandbox == source]
    if query.get("name"):
        reference = Reference.parse(query["name"])
        template = catalog.find(call.team, reference)
        snapshots = [
            each
            for each in snapshots
            if each.template is template and reference.tag in (None, each.tag)
        ]
    return page(call.request, snapshots, _place, snapshot_view)


async def roll_back(call: Call) -> Response:
    await call.services.engine.sandboxes.roll_back(call.sandbox(), call.body(Rollback).snapshot)
    return Response(status_code=204)


def _place(snapshot: Tagged) -> Place:
    """The id comes first, so a cursor that has no tag still leads to the next snapshot."""
    return snapshot.build.created_at, f"{snapshot.template.id}:{snapshot.tag}"
