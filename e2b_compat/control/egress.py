"""Routes for a sandbox's egress policy and its audit log."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.network import NetworkUpdate
from e2b_compat.http.bodies import JsonResponse, timestamp
from engine import Decision


async def update_network(call: Call) -> Response:
    body = call.body(NetworkUpdate)
    present_proxy = None
    if body.egress_proxy and body.egress_proxy.keep:
        details = await call.engine.describe(call.team, call.sandbox_id)
        present_proxy = details.status.record.options.egress.proxy
    egress = body.egress(body.allow_internet_access, present_proxy)
    await call.engine.set_egress(call.team, call.sandbox_id, egress)
    return Response(status_code=204)


async def decisions(call: Call) -> Response:
    found = await call.engine.decisions(call.team, call.sandbox_id)
    return JsonResponse(list(map(decision_view, found)))


def decision_view(decision: Decision) -> dict[str, object]:
    fields = msgspec.structs.asdict(decision)
    return {"timestamp": timestamp(fields.pop("time")), **fields}
