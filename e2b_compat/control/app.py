"""The control plane's routes."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from e2b_compat.control import (
    builds,
    egress,
    lifecycle,
    listing,
    secrets,
    snapshots,
    tags,
    telemetry,
    templates,
    uploads,
)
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
    ("GET", "/snapshots", snapshots.list_snapshots),
    ("GET", "/built-in-templates", templates.readiness),
    ("GET", "/default-templates", templates.list_built_in),
    ("GET", "/templates", templates.list_all),
    ("GET", "/v2/templates", templates.list_page),
    ("GET", "/templates/aliases/{template}", templates.look_up),
    ("POST", "/templates/tags", tags.assign),
    ("DELETE", "/templates/tags", tags.remove),
    ("GET", "/templates/{template}", templates.describe_with_builds),
    ("GET", "/v2/templates/{template}", templates.describe),
    ("PATCH", "/templates/{template}", templates.update),
    ("PATCH", "/v2/templates/{template}", templates.update),
    ("DELETE", "/templates/{template}", templates.delete),
    ("GET", "/templates/{template}/builds", templates.list_builds),
    ("GET", "/templates/{template}/tags", tags.list_tags),
    ("GET", "/templates/{template}/tags/count", tags.count),
    ("GET", "/templates/{template}/tags/exists", tags.exists),
    ("GET", "/templates/{template}/tags/groups", _refuse("The history of tags")),
    ("GET", "/templates/{template}/tags/{tag}/assignments", _refuse("The history of tags")),
    ("POST", "/v3/templates", builds.request),
    ("GET", "/templates/{template}/files/{label}", uploads.link),
    ("POST", "/v2/templates/{template}/builds/{build}", builds.start),
    ("GET", "/templates/{template}/builds/{build}/status", builds.status),
    ("GET", "/templates/{template}/builds/{build}/logs", builds.logs),
    ("POST", "/v2/templates", builds.request),
    ("POST", "/templates", _refuse("Building with a local Docker (`e2b template build`)")),
    ("PUT", "/sandboxes/{sandbox}/network", egress.update_network),
    ("GET", "/sandboxes/{sandbox}/egress", egress.decisions),
    ("POST", "/secrets", secrets.create),
    ("GET", "/secrets", secrets.list_secrets),
    ("GET", "/secrets/{secret}", secrets.describe),
    ("POST", "/secrets/{secret}", secrets.update),
    ("DELETE", "/secrets/{secret}", secrets.delete),
    (_ANY, "/volume{rest:path}", _refuse("The volumes API (volumeMounts)")),
]


def control_plane(services: Services) -> ASGIApp:
    routes = [
        (Route(path, handler, methods=methods.split()), handler)
        for methods, path, handler in _ROUTES
    ]

    async def answer(request: Request) -> Response:
        if request.scope["path"] == "/health":
            return Response(status_code=204)
        if request.method == "PUT" and request.scope["path"] == uploads.PATH:
            return await uploads.receive(services, request)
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
