"""The control plane's routes."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response

from e2b_compat.control import (
    builds,
    egress,
    lifecycle,
    listing,
    operator,
    secrets,
    snapshots,
    tags,
    telemetry,
    templates,
    uploads,
)
from e2b_compat.control.call import Call
from e2b_compat.http.errors import Unsupported

Handler = Callable[[Call], Awaitable[Response]]
_ANY = "GET POST PUT PATCH DELETE"


def _refuse(feature: str) -> Handler:
    async def handler(_call: Call) -> Response:
        raise Unsupported(feature)  # Not 404, which would read as "no such thing".

    return handler


TEAM_ROUTES: list[tuple[str, str, Handler]] = [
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
    ("POST", "/templates", _refuse("Building with a local Docker")),
    ("PUT", "/sandboxes/{sandbox}/network", egress.update_network),
    ("GET", "/sandboxes/{sandbox}/egress", egress.decisions),
    ("POST", "/secrets", secrets.create),
    ("GET", "/secrets", secrets.list_secrets),
    ("GET", "/secrets/{secret}", secrets.describe),
    ("POST", "/secrets/{secret}", secrets.update),
    ("DELETE", "/secrets/{secret}", secrets.delete),
    ("GET", "/gaps", telemetry.gaps),
    ("GET", "/unstable/sandboxes/{sandbox}/record", _refuse("The record of past runs")),
    (_ANY, "/volume{rest:path}", _refuse("The volumes API (volumeMounts)")),
]
OPERATOR_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/operator/teams", operator.list_teams),
    ("POST", "/operator/teams", operator.create_team),
    ("PATCH", "/operator/teams/{team}", operator.set_limits),
    ("GET", "/operator/keys", operator.list_keys),
    ("POST", "/operator/keys", operator.create_key),
    ("DELETE", "/operator/keys/{key}", operator.revoke_key),
    ("PUT", "/operator/shared-templates/{name}", operator.publish),
    ("DELETE", "/operator/shared-templates/{name}", operator.unpublish),
    ("GET", "/operator/metrics-key", operator.metrics_key),
    ("GET", "/operator/disk", operator.disk),
    ("POST", "/operator/prune", operator.prune),
]
