"""The control plane's routes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.responses import Response

from e2b_compat.control import (
    builds,
    egress,
    history,
    lifecycle,
    listing,
    operator,
    secrets,
    snapshots,
    tag_history,
    tags,
    team_admin,
    telemetry,
    templates,
    uploads,
    usage,
    webhooks,
)
from e2b_compat.control.call import Call
from e2b_compat.http.errors import Unsupported

Handler = Callable[[Call], Awaitable[Response]]
_ANY = "GET POST PUT PATCH DELETE"


@dataclass(frozen=True)
class Refusal:
    feature: str

    async def __call__(self, _call: Call) -> Response:
        raise Unsupported(self.feature)  # Not 404, which would read as "no such thing".


_OLD_BUILDS = Refusal("Building with a local Docker")
_LOGINS = Refusal("Logging in as a user")
_KEYS = Refusal("Managing keys without the operator")
_ADMINISTRATION = Refusal("E2B's administration API")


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
    ("GET", "/templates/{template}/tags/groups", tag_history.groups),
    ("GET", "/templates/{template}/tags/{tag}/assignments", tag_history.assignments),
    ("POST", "/v3/templates", builds.request),
    ("GET", "/templates/{template}/files/{label}", uploads.link),
    ("POST", "/v2/templates/{template}/builds/{build}", builds.start),
    ("GET", "/templates/{template}/builds/{build}/status", builds.status),
    ("GET", "/templates/{template}/builds/{build}/logs", builds.logs),
    ("POST", "/v2/templates", builds.request),
    ("POST", "/templates", _OLD_BUILDS),
    ("POST", "/templates/{template}", _OLD_BUILDS),
    ("POST", "/templates/{template}/builds/{build}", _OLD_BUILDS),
    ("PUT", "/sandboxes/{sandbox}/network", egress.update_network),
    ("GET", "/sandboxes/{sandbox}/egress", egress.decisions),
    ("POST", "/secrets", secrets.create),
    ("GET", "/secrets", secrets.list_secrets),
    ("GET", "/secrets/{secret}", secrets.describe),
    ("POST", "/secrets/{secret}", secrets.update),
    ("DELETE", "/secrets/{secret}", secrets.delete),
    ("GET", "/gaps", telemetry.gaps),
    ("GET", "/unstable/sandboxes/{sandbox}/record", history.latest_run),
    ("GET", "/sandboxes/{sandbox}/history", history.describe),
    ("GET", "/ended-sandboxes", history.list_ended),
    ("GET", "/events/sandboxes", history.team_events),
    ("GET", "/events/sandboxes/{sandbox}", history.sandbox_events),
    ("POST", "/events/webhooks", webhooks.create),
    ("GET", "/events/webhooks", webhooks.list_webhooks),
    ("GET", "/events/webhooks/{webhook}", webhooks.describe),
    ("PATCH", "/events/webhooks/{webhook}", webhooks.update),
    ("DELETE", "/events/webhooks/{webhook}", webhooks.delete),
    ("GET", "/events/webhooks/{webhook}/deliveries", webhooks.deliveries),
    ("GET", "/events/webhooks/{webhook}/stats", webhooks.stats),
    ("GET", "/teams/{team}/metrics", usage.team_metrics),
    ("GET", "/teams/{team}/metrics/max", usage.team_maximum),
    ("GET", "/teams", _LOGINS),
    ("POST", "/access-tokens", _LOGINS),
    ("DELETE", "/access-tokens/{key}", _LOGINS),
    ("GET POST", "/api-keys", _KEYS),
    ("PATCH DELETE", "/api-keys/{key}", _KEYS),
    ("GET", "/nodes", _ADMINISTRATION),
    ("GET POST", "/nodes/{node}", _ADMINISTRATION),
    (_ANY, "/admin/{rest:path}", _ADMINISTRATION),
    (_ANY, "/volume{rest:path}", Refusal("The volumes API (volumeMounts)")),
]
OPERATOR_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/operator/teams", team_admin.list_teams),
    ("POST", "/operator/teams", team_admin.create_team),
    ("PATCH", "/operator/teams/{team}", team_admin.set_limits),
    ("DELETE", "/operator/teams/{team}", team_admin.delete_team),
    ("GET", "/operator/usage", usage.report),
    ("GET", "/operator/keys", team_admin.list_keys),
    ("POST", "/operator/keys", team_admin.create_key),
    ("DELETE", "/operator/keys/{key}", team_admin.revoke_key),
    ("PUT", "/operator/shared-templates/{name}", operator.publish),
    ("DELETE", "/operator/shared-templates/{name}", operator.unpublish),
    ("GET", "/operator/metrics-key", operator.metrics_key),
    ("POST", "/operator/console-links", operator.console_link),
    ("GET", "/operator/nodes", operator.no_nodes),  # A front has its own of these three.
    ("PATCH", "/operator/nodes/{name}", operator.no_nodes),
    ("DELETE", "/operator/nodes/{name}", operator.no_nodes),
    ("GET", "/operator/disk", operator.disk),
    ("POST", "/operator/prune", operator.prune),
]
