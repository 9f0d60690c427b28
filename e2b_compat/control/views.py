"""Records as E2B's clients want to see them."""

from e2b_compat.control.network import network_view
from e2b_compat.http.bodies import timestamp
from e2b_compat.services.bundle import Services, in_this_process
from engine import OnTimeout, Sandbox, SandboxDetails, SandboxRecord, SandboxStatus, State, Tagged

ENVD_VERSION = "0.6.13"  # The SDK enables all of its features for this version.
_CLIENT_ID = "e2bcompat"


def connection_view(services: Services, record: SandboxRecord) -> dict[str, object]:
    """Return the reply to a create, a connect or a fork."""
    view = _identity(record)
    view["domain"] = services.domain
    view["envdAccessToken"] = services.credentials.access_token(record.id)
    if not record.options.ingress.public:
        view["trafficAccessToken"] = services.credentials.traffic_token(record.id)
    return view


def listed_view(record: SandboxRecord) -> dict[str, object]:
    paused = record.state is State.PAUSED
    view = _identity(record) | {
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp((record.paused_at if paused else record.deadline) or 0),
        "diskSizeMB": record.disk_mib,
        "state": "paused" if paused else "running",
        "metadata": record.options.metadata,
        "pausedRetentionSeconds": record.options.paused_retention_s,
        "expiresAt": timestamp(record.deadline) if paused and record.deadline else None,
    }
    if paused:
        view["pauseMode"] = "full" if record.has_memory else "filesystem"
    return view


def status_view(status: SandboxStatus) -> dict[str, object]:
    return listed_view(status.record) | _trouble(status)


def described_view(services: Services, details: SandboxDetails) -> dict[str, object]:
    record, options = details.status.record, details.status.record.options
    view = status_view(details.status) | {
        "envdAccessToken": services.credentials.access_token(record.id),
        "allowInternetAccess": options.egress.allow_internet,
        "lifecycle": {
            "onTimeout": "kill" if options.on_timeout is OnTimeout.KILL else "pause",
            "autoResume": options.auto_resume,
        },
    }
    if network := network_view(options, details.uninspected_names):
        view["network"] = network
    if record.state is State.PAUSED:
        view["envdUnresponsiveAtPause"] = record.unresponsive_at_pause
    else:
        view["domain"] = services.domain
    return view


def detail_view(services: Services, record: SandboxRecord) -> dict[str, object]:
    uninspected = in_this_process(services.engine).uninspected_names(record.options.egress)
    details = SandboxDetails(SandboxStatus(record, 0), uninspected)
    return described_view(services, details) | trouble_view(services, record)


def trouble_view(services: Services, record: SandboxRecord) -> dict[str, object]:
    sandbox = in_this_process(services.engine).sandboxes.find(record.id)
    return _trouble(sandbox) if sandbox else {}


def snapshot_view(snapshot: Tagged) -> dict[str, object]:
    template = snapshot.template
    name = f"{template.owner}/{template.name}" if template.name else template.id
    full_name = f"{name}:{snapshot.tag}"
    return {"snapshotID": full_name, "names": [full_name] if template.name else []}


def _trouble(sandbox: SandboxStatus | Sandbox) -> dict[str, object]:
    """Return two fields that E2B does not have. They are absent while all is well."""
    fields = {"stalled": sandbox.stall, "damaged": sandbox.damaged}
    return {name: value for name, value in fields.items() if value}


def _identity(record: SandboxRecord) -> dict[str, object]:
    view: dict[str, object] = {
        "templateID": record.template_id,
        "sandboxID": record.id,
        "clientID": _CLIENT_ID,
        "envdVersion": ENVD_VERSION,
        "cpuCount": record.shape.vcpus,
        "memoryMB": record.shape.memory_mib,
    }
    if record.template_name:
        view["alias"] = record.template_name
    return view
