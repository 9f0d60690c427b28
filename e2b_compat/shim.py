"""Calls that this server has and E2B lacks, made with the SDK's own objects and connections."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx
    from e2b import AsyncSandbox, Sandbox, SnapshotInfo

# The SDK is imported on use: the server and the command line load this package too.


def rollback(sandbox: "Sandbox", snapshot: "SnapshotInfo | str") -> None:
    """Put `sandbox` back as one of its snapshots has it, keeping its id, tokens and deadline."""
    from e2b.api.client_sync import get_api_client

    client = get_api_client(sandbox.connection_config).get_httpx_client()
    _check(client.post(f"/sandboxes/{sandbox.sandbox_id}/rollback", json=_body(snapshot)))


async def async_rollback(sandbox: "AsyncSandbox", snapshot: "SnapshotInfo | str") -> None:
    """`rollback`, for an `AsyncSandbox`."""
    from e2b.api.client_async import get_api_client

    client = get_api_client(sandbox.connection_config).get_async_httpx_client()
    _check(await client.post(f"/sandboxes/{sandbox.sandbox_id}/rollback", json=_body(snapshot)))


def _body(snapshot: "SnapshotInfo | str") -> dict[str, str]:
    return {"snapshotID": snapshot if isinstance(snapshot, str) else snapshot.snapshot_id}


def _check(response: "httpx.Response") -> None:
    from e2b import NotFoundException
    from e2b.api import handle_api_exception

    if response.status_code == 404:
        raise NotFoundException(response.json()["message"])
    if not response.is_success:
        raise handle_api_exception(response)
