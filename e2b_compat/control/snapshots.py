"""Routes for snapshots, which E2B's API treats as templates."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import cursor, page_size, take
from e2b_compat.control.views import snapshot_view
from e2b_compat.http.bodies import JsonResponse
from engine import snapshot_place


class NewSnapshot(msgspec.Struct):
    name: str | None = None
    memory: bool | None = None


class Rollback(msgspec.Struct):
    snapshot: str = msgspec.field(name="snapshotID")


async def create(call: Call) -> Response:
    body = call.body(NewSnapshot)
    snapshot = await call.engine.snapshot(
        call.team, call.sandbox_id, body.name, body.memory is not False
    )
    return JsonResponse(snapshot_view(snapshot), 201)


async def list_snapshots(call: Call) -> Response:
    query = call.request.query_params
    source, name = query.get("sandboxID", "").partition("-")[0], query.get("name", "")
    found = await call.engine.snapshots(
        call.team, source, name, cursor(call.request), page_size(call.request) + 1
    )
    chosen, headers = take(call.request, found, snapshot_place)
    return JsonResponse(list(map(snapshot_view, chosen)), headers=headers)


async def roll_back(call: Call) -> Response:
    await call.engine.describe(
        call.team, call.sandbox_id
    )  # A missing sandbox is the first complaint.
    await call.engine.roll_back(call.team, call.sandbox_id, call.body(Rollback).snapshot)
    return Response(status_code=204)
