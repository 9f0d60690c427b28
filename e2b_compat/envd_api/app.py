"""The routes of a sandbox's envd API."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from e2b_compat.envd_api import filesystem, process
from e2b_compat.envd_api.access import authorize
from e2b_compat.envd_api.compose import compose
from e2b_compat.envd_api.download import download
from e2b_compat.envd_api.envelopes import RpcError
from e2b_compat.envd_api.rpc import Rpc, StreamMethod, answer_stream, answer_unary
from e2b_compat.envd_api.upload import upload
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError, Unsupported, sandbox_not_found
from e2b_compat.services.bundle import Services
from e2b_compat.services.reach import Target, reach, require_reachable
from engine import GuestUnavailable

NO_RESUME = "x-no-resume"  # A request with this header leaves a paused sandbox paused.
_SERVICES = {"/process.Process": process.METHODS, "/filesystem.Filesystem": filesystem.METHODS}
_READS = {
    ("GET", "/files"),
    ("POST", "/filesystem.Filesystem/Stat"),
    ("POST", "/filesystem.Filesystem/ListDir"),
}
_ORCHESTRATOR_PATHS = {"/init", "/freeze", "/unfreeze", "/collapse", "/fsfreeze", "/fsthaw"}


async def serve_envd(services: Services, sandbox: Target, request: Request, send: Send) -> None:
    route = (request.method, request.scope["path"])
    require_reachable(services, sandbox)
    if route != ("GET", "/health") or sandbox.paused:  # Only the token's holder may wake it.
        authorize(request, services.credentials.access_token(sandbox.id))
    if request.method == "POST" and route[1] in _ORCHESTRATOR_PATHS:
        refusal = Unsupported("Control of envd by an orchestrator")
        owner = sandbox.record.owner
        services.gaps.note(owner, "refused feature", refusal.feature, request.headers)
        raise refusal
    waking = NO_RESUME not in request.headers
    guest = await reach(services, sandbox, reading=route in _READS, waking=waking)

    service, _, name = request.scope["path"].rpartition("/")
    if request.method == "POST" and service in _SERVICES:
        method = _SERVICES[service].get(name, _unimplemented)
        rpc = Rpc(request, sandbox, guest, services.guests)
        if method is _unimplemented:
            _note_unknown(services, sandbox, request)
        if isinstance(method, StreamMethod):
            await answer_stream(rpc, method, send)
        else:
            await answer_unary(rpc, method, send)
        return
    try:
        if route == ("GET", "/files"):
            await download(guest, request, send)
            return
        if route == ("POST", "/files"):
            response: Response = JsonResponse(await upload(guest, request))
        elif route == ("POST", "/files/compose"):
            response = JsonResponse(await compose(guest, request))
        else:
            response = await _answer_from_host(services, sandbox, request)
    except GuestUnavailable:
        status = await services.guests.find(sandbox.id)
        if guest.ended and not (status and status.serving):
            raise sandbox_not_found(sandbox.id) from None
        raise
    await response(request.scope, request.receive, send)


async def _unimplemented(rpc: Rpc) -> object:
    # Not 404, which the SDK would take for a missing file or process.
    raise RpcError("unimplemented", f"{rpc.request.scope['path'][:200]} is not implemented")


def _note_unknown(services: Services, sandbox: Target, request: Request) -> None:
    what = f"{request.method} {request.scope['path']} of envd"
    services.gaps.note(sandbox.record.owner, "unknown route", what, request.headers)


async def _answer_from_host(services: Services, sandbox: Target, request: Request) -> Response:
    route, owner = (request.method, request.scope["path"]), sandbox.record.owner
    if route == ("GET", "/health"):
        return Response(status_code=204, headers={"Cache-Control": "no-store"})
    if route == ("GET", "/envs"):
        return JsonResponse(await services.engine.variables(owner, sandbox.id))
    if route == ("GET", "/metrics"):
        sample = (await services.engine.latest_samples(owner, [sandbox.id])).get(sandbox.id)
        if sample is None:
            raise ApiError(503, "the first sample is taken within 5 s of the sandbox's start")
        names = "ts cpu_count cpu_used_pct mem_total mem_used mem_cache disk_total disk_used"
        return JsonResponse(dict(zip(names.split(), (int(sample.time), *sample[1:]), strict=True)))
    _note_unknown(services, sandbox, request)
    raise ApiError(404, f"no route for {route[0]} {route[1][:200]}")
