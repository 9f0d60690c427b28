"""Reading requests, within limits of size and time."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from starlette.requests import Request

from e2b_compat.http.errors import ApiError

_BODY_TIMEOUT_S = 60
_STREAM_IDLE_S = 600
_T = TypeVar("_T")


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the request's body is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the request's body took over {_BODY_TIMEOUT_S} s to arrive") from None
    return bytes(body)


async def stream_body(
    request: Request, idle_s: float | None = _STREAM_IDLE_S
) -> AsyncIterator[bytes]:
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout(idle_s):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise ApiError(408, f"the request's body stopped for {idle_s} s") from None
        if chunk is None:
            return
        if chunk:
            yield chunk


def decode_json(data: bytes, kind: type[_T], *, strict: bool = True) -> _T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind, strict=strict)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise ApiError(400, f"invalid request: {str(error)[:500]}") from None


def int_parameter(
    request: Request, name: str, default: int, low: int = 0, high: int = 2**62
) -> int:
    text = request.query_params.get(name)
    if text is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20 and low <= int(text) <= high):
        raise ApiError(400, f"{name} must be a whole number from {low} to {high}")
    return int(text)


def choice_parameter(request: Request, name: str, *choices: str) -> str:
    """The first choice is the default."""
    text = request.query_params.get(name, choices[0])
    if text not in choices:
        raise ApiError(400, f"{name} must be one of: {', '.join(choices)}")
    return text


def levels_parameter(request: Request) -> tuple[str, ...]:
    """The levels of a log from the one that is asked for upwards."""
    levels = ("debug", "info", "warn", "error")
    return levels[levels.index(choice_parameter(request, "level", *levels)) :]


def list_parameter(request: Request, name: str) -> set[str]:
    """Clients repeat the parameter, or join its values with commas."""
    return set(filter(None, ",".join(request.query_params.getlist(name)).split(",")))
