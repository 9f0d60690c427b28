"""Routes for a sandbox's egress policy and its audit log."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.network import NetworkUpdate
from e2b_compat.http.bodies import JsonResponse, timestamp


async def update_network(call: Call) -> Response:
    body = call.body(NetworkUpdate)
    egress = body.egress(body.allow_internet_access)
    await call.engine.set_egress(call.team, call.sandbox_id, egress)
    return Response(status_code=204)


async def decisions(call: Call) -> Response:
    views = map(msgspec.structs.asdict, await call.engine.decisions(call.team, call.sandbox_id))
    return JsonResponse([{"timestamp": timestamp(view.pop("time")), **view} for view in views])
