"""`POST /files/compose`, made of the file operations that every envd has."""

import contextlib
import posixpath
import secrets
from collections.abc import AsyncGenerator

import msgspec
from starlette.requests import Request

from e2b_compat.envd_api.upload import MAX_FILES
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import decode_json, read_body
from engine import EngineError, Guest, GuestRefusal, wire

_MAX_BODY_BYTES = 1024 * 1024
_CLEAN_UP_S = 10


class _Composition(msgspec.Struct):
    source_paths: list[str] | None = None
    destination: str | None = None
    username: str | None = None


async def compose(guest: Guest, request: Request) -> object:
    """Join the sources into the destination, and delete them. A failure changes neither."""
    body = decode_json(await read_body(request, _MAX_BODY_BYTES), _Composition)
    sources, user = body.source_paths, body.username or ""
    if not sources:
        raise ApiError(400, "source_paths must not be empty")
    if len(sources) > MAX_FILES:
        raise ApiError(400, f"source_paths may hold up to {MAX_FILES} paths")
    if not body.destination:
        raise ApiError(400, "destination is required")
    existing = await _find(guest, body.destination, user)
    destination = existing.path if existing else body.destination.rstrip("/")
    for source in sources:
        await _check_source(guest, source, destination, user)
    try:
        composed = await _assemble(guest, sources, destination, user)
    except GuestRefusal as refusal:
        status = 507 if refusal.code == "no_space" else 500
        raise ApiError(status, f"cannot compose {destination}: {refusal}") from None
    for source in sources:
        with contextlib.suppress(GuestRefusal):
            await _remove_source(guest, source, composed, user)
    return {"name": posixpath.basename(composed.path), "type": "file", "path": composed.path}


async def _find(guest: Guest, path: str, user: str) -> wire.Entry | None:
    try:
        return await guest.call(wire.Stat(path, user), wire.Entry)
    except GuestRefusal as refusal:
        if refusal.code in ("unauthenticated", "invalid_argument"):
            raise
        return None


async def _check_source(guest: Guest, source: str, destination: str, user: str) -> None:
    entry = await _find(guest, source, user)
    if destination == (entry.path if entry else source):
        raise ApiError(400, f'source path "{source}" cannot be the same as destination')
    if entry is None or entry.link_target == entry.path:  # envd shows a dangling link like that.
        raise ApiError(404, f"source file not found: {source}")
    if entry.kind != "file":
        raise ApiError(400, f"source path is not a regular file: {source}")


async def _assemble(guest: Guest, sources: list[str], destination: str, user: str) -> wire.Entry:
    name = f".e2b-compose.{secrets.token_hex(16)}.tmp"
    draft = posixpath.join(posixpath.dirname(destination), name)
    try:
        async with contextlib.aclosing(_contents(guest, sources, user)) as content:
            await guest.write_file(wire.WriteFile(draft, user), content)
        return await guest.call(wire.Move(draft, destination, user), wire.Entry)
    except BaseException:  # Also when the client hangs up.
        with contextlib.suppress(EngineError):
            await guest.call(wire.Remove(draft, user), wire.Done, _CLEAN_UP_S)
        raise


async def _contents(guest: Guest, sources: list[str], user: str) -> AsyncGenerator[bytes]:
    for source in sources:
        reading = guest.sequence(wire.ReadFile(source, user), wire.Opened, bytes)
        async with contextlib.aclosing(reading) as frames:
            async for frame in frames:
                if isinstance(frame, bytes):
                    yield frame


async def _remove_source(guest: Guest, source: str, composed: wire.Entry, user: str) -> None:
    if posixpath.basename(source) == posixpath.basename(composed.path):
        # Through a linked directory, the source may be the destination under another path.
        entry = await guest.call(wire.Stat(source, user), wire.Entry)
        if (entry.size, entry.modified_ns) == (composed.size, composed.modified_ns):
            return
    await guest.call(wire.Remove(source, user), wire.Done)
