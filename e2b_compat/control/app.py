"""The control plane's routes."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from e2b_compat.control import egress, lifecycle, listing, secrets, snapshots, telemetry
from e2b_compat.control.call import MAX_BODY_BYTES, Call
from e2b_compat.http.errors import ApiError, as_api_error, unsupported
from e2b_compat.http.requests import read_body
from e2b_compat.services import Services
from engine import EngineError

Handler = Callable[[Call], Awaitable[Response]]
_ANY = "GET POST PUT PATCH DELETE"


def _refuse(feature: str) -> Handler:
    async def handler(_call: Call) -> Response:
        raise unsupported(feature)  # Not 404, which would read as "no such thing".

    return handler


_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v2/sandboxes", lifecycle.create),
    ("POST", "/sandboxes", lifecycle.create),
    ("GET", "/v2/sandboxes", listing.list_sandboxes),
    ("GET", "/sandboxes", listing.list_running),
    ("GET", "/sandboxes/metrics", telemetry.latest_metrics),
    ("GET", "/sandboxes/{sandbox}", lifecycle.describe),
    ("DELETE", "/sandboxes/{sandbox}", lifecycle.kill),
    ("POST", "/sandboxes/{sandbox}/timeout", lifecycle.set_timeout),
    ("POST", "/sandboxes/{sandbox}/refreshes", lifecycle.refresh),
    ("POST", "/v2/sandboxes/{sandbox}/connect", lifecycle.connect),
    ("POST", "/sandboxes/{sandbox}/connect", lifecycle.connect),
    ("POST", "/sandboxes/{sandbox}/resume", lifecycle.resume),
    ("POST", "/sandboxes/{sandbox}/pause", lifecycle.pause),
    ("POST", "/sandboxes/{sandbox}/fork", lifecycle.fork),
    ("PUT", "/sandboxes/{sandbox}/paused-retention", lifecycle.set_paused_retention),
    ("GET", "/sandboxes/{sandbox}/metrics", telemetry.metrics),
    ("GET", "/sandboxes/{sandbox}/logs", telemetry.old_logs),
    ("GET", "/v2/sandboxes/{sandbox}/logs", telemetry.logs),
    ("POST", "/sandboxes/{sandbox}/snapshots", snapshots.create),
    ("POST", "/sandboxes/{sandbox}/rollback", snapshots.roll_back),
    ("GET", "/built-in-templates", snapshots.built_in_templates),
    ("GET", "/snapshots", snapshots.list_snapshots),
    ("DELETE", "/templates/tags", _refuse("The template API")),
    ("DELETE", "/templates/{template}", snapshots.delete),
    ("PUT", "/sandboxes/{sandbox}/network", egress.update_network),
    ("GET", "/sandboxes/{sandbox}/egress", egress.decisions),
    ("POST", "/secrets", secrets.create),
    ("GET", "/secrets", secrets.list_secrets),
    ("GET", "/secrets/{secret}", secrets.describe),
    ("POST", "/secrets/{secret}", secrets.update),
    ("DELETE", "/secrets/{secret}", secrets.delete),
    (_ANY, "/volume{rest:path}", _refuse("The volumes API (volumeMounts)")),
    *(
        (_ANY, f"{prefix}templates{{rest:path}}", _refuse("The template API"))
        for prefix in ("/", "/v2/", "/v3/", "/default-")
    ),
]


def control_plane(services: Services) -> ASGIApp:
    routes = [
        (Route(path, handler, methods=methods.split()), handler)
        for methods, path, handler in _ROUTES
    ]

    async def answer(request: Request) -> Response:
        if request.scope["path"] == "/health":
            return Response(status_code=204)
        team = services.credentials.team_of(request.headers.get("x-api-key", ""))
        if team is None:
            raise ApiError(401, "missing or invalid API key; `e2b-compat env` prints the right one")
        # Matched undecoded, since a snapshot's id holds an encoded slash.
        scope = {**request.scope, "path": request.scope["raw_path"].decode("latin-1")}
        status = 404
        for route, handler in routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                request.scope["path_params"] = found["path_params"]
                return await handler(
                    Call(services, request, team, await read_body(request, MAX_BODY_BYTES))
                )
            status = 405 if match is Match.PARTIAL else status
        # The SDK knows these first words as an unknown route.
        raise ApiError(
            status, f"validation error: no route for {request.method} {scope['path'][:200]}"
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await answer(Request(scope, receive))
        except (ApiError, EngineError) as error:
            response = as_api_error(error).response()
        await response(scope, receive, send)

    return app
