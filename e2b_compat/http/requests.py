"""Reading requests, within limits of size and time."""

import asyncio
import datetime
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
from starlette.requests import Request

from e2b_compat.http.budget import SMALL_BYTES, Claim
from e2b_compat.http.errors import ApiError
from engine import buffers

BODY_TIMEOUT_S = 60
_MAX_COMMAS = 2**19
_DECODED_ITEM_BYTES = 128
_FEW_BYTES = 1024
STREAM_IDLE_S = 600
_T = TypeVar("_T")


async def read_body(
    request: Request, limit: int, length_of: Callable[[bytearray], int] | None = None
) -> bytes:
    """Read a whole body of up to `limit` bytes.

    A large body keeps its room in the request's claim afterwards, to cover its decoded copy. A
    chunked body needs room for `limit`, unless `length_of` can tell its length from its first
    bytes.
    """
    chunked = "transfer-encoding" in request.headers
    most = limit if chunked else int(request.headers.get("content-length", 0))
    if most > limit:
        raise _too_large(limit)
    claim: Claim | None = request.scope.get("claim")
    if claim and not chunked and most > SMALL_BYTES:
        await claim.take(most)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S) as deadline:
            async for chunk in request.stream():
                body += chunk
                if length_of and len(body) > SMALL_BYTES:
                    most = limit = min(limit, length_of(body))
                if len(body) > limit:
                    raise _too_large(limit)
                if claim and not claim.size and len(body) > SMALL_BYTES:
                    deadline.reschedule(None)
                    await claim.take(most)
                    deadline.reschedule(asyncio.get_running_loop().time() + BODY_TIMEOUT_S)
    except TimeoutError:
        raise too_slow() from None
    if claim:
        claim.shrink(len(body))
    return bytes(body)


def too_slow() -> ApiError:
    return ApiError(408, f"the request's body took over {BODY_TIMEOUT_S} s to arrive")


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the request's body is over the limit of {limit} bytes")


async def stream_body(
    request: Request, idle_s: float | None = STREAM_IDLE_S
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
    # Short values take far more room as objects, and one wide character widens a whole string.
    if (commas := data.count(b",")) > _MAX_COMMAS:
        raise ApiError(400, f"invalid request: it has over {_MAX_COMMAS} commas")
    if len(data) > _FEW_BYTES:
        widened = 0 if data.isascii() and b"\\" not in data else 3 * len(data)
        buffers.note("request", commas * _DECODED_ITEM_BYTES + widened)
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


def time_parameter(request: Request, name: str, default: float) -> float:
    text = request.query_params.get(name)
    return default if text is None else parse_time(text, name)


def parse_time(text: str, name: str) -> float:
    """Parse a date or a time, which is in UTC unless it says otherwise."""
    try:
        moment = datetime.datetime.fromisoformat(text)
        return (
            moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
            .astimezone(datetime.UTC)
            .timestamp()
        )
    except (ValueError, OverflowError):
        raise ApiError(400, f"{name} must be an RFC 3339 time") from None


def flag_parameter(request: Request, name: str) -> bool:
    return choice_parameter(request, name, "false", "true", "False", "True").lower() == "true"


def choice_parameter(request: Request, name: str, *choices: str) -> str:
    """Return a query parameter that must be one of `choices`. The first is the default."""
    text = request.query_params.get(name, choices[0])
    if text not in choices:
        raise ApiError(400, f"{name} must be one of: {', '.join(choices)}")
    return text


def levels_parameter(request: Request) -> tuple[str, ...]:
    """Return the log level that the request asks for, and all higher levels."""
    levels = ("debug", "info", "warn", "error")
    return levels[levels.index(choice_parameter(request, "level", *levels)) :]


def list_parameter(request: Request, name: str) -> set[str]:
    """Return a query parameter's values, which clients may repeat or join with commas."""
    return set(filter(None, ",".join(request.query_params.getlist(name)).split(",")))
