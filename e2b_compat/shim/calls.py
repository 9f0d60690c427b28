"""Calls that this server has and E2B lacks, made with the SDK's own objects and connections."""

import datetime
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import httpx
    from e2b import AsyncSandbox, Sandbox, SnapshotInfo

# The SDK is imported on use: the server and the command line load this package too.


class EgressDecision(msgspec.Struct, frozen=True):
    """One entry of a sandbox's egress log.

    `kind` is `dns`, `connection` or `request`, or `dropped` for a count of unrecorded decisions.
    """

    timestamp: datetime.datetime
    kind: str
    allowed: bool
    reason: str
    name: str | None
    address: str | None
    port: int | None
    detail: str


def rollback(sandbox: "Sandbox", snapshot: "SnapshotInfo | str") -> None:
    """Restore `sandbox` to one of its snapshots, keeping its id, tokens and deadline."""
    _call(sandbox, "POST", "rollback", _naming(snapshot))


async def async_rollback(sandbox: "AsyncSandbox", snapshot: "SnapshotInfo | str") -> None:
    await _async_call(sandbox, "POST", "rollback", _naming(snapshot))


def egress_log(sandbox: "Sandbox") -> list[EgressDecision]:
    """What `sandbox` was allowed and refused on the network, oldest first."""
    return msgspec.json.decode(_call(sandbox, "GET", "egress"), type=list[EgressDecision])


async def async_egress_log(sandbox: "AsyncSandbox") -> list[EgressDecision]:
    return msgspec.json.decode(
        await _async_call(sandbox, "GET", "egress"), type=list[EgressDecision]
    )


def _naming(snapshot: "SnapshotInfo | str") -> dict[str, str]:
    return {"snapshotID": snapshot if isinstance(snapshot, str) else snapshot.snapshot_id}


def _call(sandbox: "Sandbox", method: str, route: str, body: Any = None) -> bytes:
    from e2b.api.client_sync import get_api_client

    client = get_api_client(sandbox.connection_config).get_httpx_client()
    return _content(client.request(method, f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body))


async def _async_call(sandbox: "AsyncSandbox", method: str, route: str, body: Any = None) -> bytes:
    from e2b.api.client_async import get_api_client

    client = get_api_client(sandbox.connection_config).get_async_httpx_client()
    return _content(
        await client.request(method, f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)
    )


def _content(response: "httpx.Response") -> bytes:
    from e2b import NotFoundException
    from e2b.api import handle_api_exception

    if response.status_code == 404:
        raise NotFoundException(response.json()["message"])
    if not response.is_success:
        raise handle_api_exception(response)
    return response.content
