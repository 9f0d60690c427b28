"""Connect RPC over JSON: one call, and the two ways to answer it."""

import asyncio
import base64
import contextlib
import functools
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple, TypeVar

import msgspec
from starlette.requests import Request
from starlette.types import Send

import engine
from e2b_compat.envd_api.envelopes import (
    END,
    MAX_MESSAGE_BYTES,
    EnvelopeReader,
    RpcError,
    envelope,
    envelope_length,
)
from e2b_compat.http import bodies, requests
from e2b_compat.http.budget import SMALL_BYTES, Claim
from e2b_compat.http.errors import Abort, ApiError
from e2b_compat.http.requests import decode_json, read_body, stream_body
from e2b_compat.services.reach import Target

_STREAM_TYPE, _UNARY_TYPE = "application/connect+json", "application/json"
_KEEPALIVE_S = 90
_MAX_TIMEOUT_MS = 10**10
_BUFFERED_BYTES = 256 * 1024
_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "aborted": 409,
    "resource_exhausted": 429,
    "data_loss": 500,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
_CODES = {408: "deadline_exceeded", 429: "resource_exhausted"}
_FAILURES = (RpcError, ApiError, engine.EngineError, TimeoutError)
_T = TypeVar("_T")


class Rpc:
    def __init__(self, request: Request, sandbox: Target, guest: engine.Guest) -> None:
        self.request, self.sandbox, self.guest = request, sandbox, guest
        self._began = time.monotonic()
        self.deadline = asyncio.timeout(None)

    @property
    def user(self) -> str:
        """The guest's account that the call asks for. The header is no proof of identity."""
        scheme, _, encoded = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return ""
        try:
            return base64.b64decode(encoded).decode().partition(":")[0]
        except ValueError:
            raise RpcError(
                "unauthenticated", "invalid username: it is not base64 of UTF-8"
            ) from None

    @property
    def remaining_s(self) -> float | None:
        timeout_ms = min(self.number("connect-timeout-ms", 0), _MAX_TIMEOUT_MS)
        return max(0, timeout_ms / 1000 - (time.monotonic() - self._began)) if timeout_ms else None

    def number(self, header: str, default: float) -> float:
        with contextlib.suppress(ValueError):
            value = float(self.request.headers.get(header, default))
            if 0 <= value < math.inf:
                return value
        raise RpcError("invalid_argument", f"the {header} header must be a positive number")

    def limit_to(self, seconds: float | None) -> None:
        self.deadline.reschedule(
            None if seconds is None else asyncio.get_running_loop().time() + seconds
        )

    async def message(self, kind: type[_T]) -> _T:
        """Read the request's only message."""
        enveloped = self.request.headers["content-type"].lower().startswith(_STREAM_TYPE)
        length_of = envelope_length if enveloped else None
        body = await read_body(self.request, MAX_MESSAGE_BYTES + 5, length_of)
        if enveloped:
            reader = EnvelopeReader()
            body = next(reader.feed(body), b"")
            reader.finish()
        return decode_json(body, kind, strict=False)

    async def messages(self, kind: type[_T]) -> AsyncIterator[_T]:
        """Yield a stream's messages. Drop each before asking for the next, to free its room."""
        reader, chunks = EnvelopeReader(), stream_body(self.request, idle_s=None)
        decode = functools.partial(decode_json, kind=kind, strict=False)
        claim: Claim | None = self.request.scope.get("claim")
        due = None  # Between messages, a stream may be idle for ever.
        while True:
            try:
                async with asyncio.timeout_at(due):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                raise requests.too_slow() from None
            if chunk is None:
                break
            for message in map(decode, reader.feed(chunk)):
                yield message
                del message
                due = None
                if claim:
                    claim.shrink(0)
                await asyncio.sleep(0)  # One chunk may hold thousands.
            if (size := reader.awaited) is not None:
                if claim and not claim.size and size > SMALL_BYTES:
                    await claim.take(size)
                    due = None
                due = due or asyncio.get_running_loop().time() + requests.BODY_TIMEOUT_S
        reader.finish()


class Listing(NamedTuple):
    """A reply of the form `{key: [...]}` that is sent as its items arrive."""

    key: str
    batches: AsyncGenerator[list[object]]


UnaryMethod = Callable[[Rpc], Awaitable[object]]


class StreamMethod(NamedTuple):
    events: Callable[[Rpc], AsyncGenerator[object]]
    keepalive: object = None


async def answer_unary(rpc: Rpc, method: UnaryMethod, send: Send) -> None:
    begun, body = False, bytearray()
    try:
        _require_type(rpc, _UNARY_TYPE)
        async with rpc.deadline:
            rpc.limit_to(rpc.remaining_s)
            reply = await method(rpc)
            if isinstance(reply, Listing):
                async with contextlib.aclosing(_encode_listing(reply)) as pieces:
                    async for piece in pieces:
                        body += piece
                        engine.buffers.note("request", 2 * len(body))
                        if len(body) > _BUFFERED_BYTES:
                            if not begun:
                                await bodies.begin(
                                    send, 200, [(b"content-type", _UNARY_TYPE.encode())]
                                )
                            begun = True
                            await bodies.write(send, bytes(body))
                            body.clear()
            else:
                body += msgspec.json.encode(reply)
        status = 200
    except _FAILURES as error:
        if begun:
            raise Abort from error
        failure = _describe(error)
        status, body = _STATUSES[failure["code"]], bytearray(msgspec.json.encode(failure))
    if not begun:
        headers = [(b"content-type", _UNARY_TYPE.encode()), (b"content-length", b"%d" % len(body))]
        await bodies.begin(send, status, headers)
    await bodies.write(send, bytes(body), last=True)


async def answer_stream(rpc: Rpc, method: StreamMethod, send: Send) -> None:
    stream, end = _Stream(send, method.keepalive), {}
    try:
        _require_type(rpc, _STREAM_TYPE)
        asked_s = rpc.number("keepalive-ping-interval", 0)
        stream.interval_s = min(max(asked_s or _KEEPALIVE_S, 1), 3600)
        async with rpc.deadline, contextlib.aclosing(method.events(rpc)) as messages:
            rpc.limit_to(rpc.remaining_s)
            async for message in messages:
                await stream.emit(message)
    except _FAILURES as error:
        end = {"error": _describe(error)}
    finally:
        stream.stop_keeping_alive()
    await stream.emit(end, END)


class _Stream:
    """A streamed reply. After its first message, pings fill any silence of `interval_s`."""

    def __init__(self, send: Send, keepalive: object) -> None:
        self._send, self._keepalive = send, keepalive
        self.interval_s: float = _KEEPALIVE_S
        self._last_sent = 0.0
        # A timer until the first ping is due: most streams end sooner, and a task costs more.
        self._pinging: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def emit(self, message: object, flag: int = 0) -> None:
        if not self._last_sent:
            await bodies.begin(self._send, 200, [(b"content-type", _STREAM_TYPE.encode())])
            if self._keepalive and flag != END:
                loop = asyncio.get_running_loop()
                self._pinging = loop.call_later(self.interval_s, self._start_pinging)
        self._last_sent = time.monotonic()
        await bodies.write(self._send, envelope(message, flag), last=flag == END)

    def stop_keeping_alive(self) -> None:
        if self._pinging:
            self._pinging.cancel()

    def _start_pinging(self) -> None:
        self._pinging = engine.watched(self._ping())

    async def _ping(self) -> None:
        while True:
            if time.monotonic() - self._last_sent >= self.interval_s - 0.01:
                await self.emit(self._keepalive)
            await asyncio.sleep(self._last_sent + self.interval_s - time.monotonic())


async def _encode_listing(listing: Listing) -> AsyncGenerator[bytes]:
    yield b'{"%s":[' % listing.key.encode()
    separator = b""
    async with contextlib.aclosing(listing.batches) as batches:
        async for batch in batches:
            if batch:
                yield separator + msgspec.json.encode(batch)[1:-1]
                separator = b","
    yield b"]}"


def _require_type(rpc: Rpc, expected: str) -> None:
    headers = rpc.request.headers
    if headers.get("content-type", "").partition(";")[0].strip().lower() != expected:
        raise RpcError("invalid_argument", f"this method takes the content type {expected}")
    if headers.get("content-encoding", "identity") != "identity":
        raise RpcError("unimplemented", "compressed requests are not supported")


def _describe(error: Exception) -> dict[str, str]:
    code, message = "internal", str(error)
    if isinstance(error, RpcError | engine.GuestRefusal):
        code = error.code if error.code in _STATUSES else "internal"
    elif isinstance(error, TimeoutError):
        code, message = "deadline_exceeded", "the call's deadline passed"
    elif isinstance(error, ApiError):
        code = _CODES.get(error.status, "invalid_argument")
    elif isinstance(error, engine.InvalidRequest):
        code = "invalid_argument"
    elif isinstance(error, engine.HostFull | engine.StoreFull):
        code = "resource_exhausted"
    elif isinstance(error, engine.SandboxDamaged):
        code = "data_loss"
    elif isinstance(error, engine.GuestPaused):
        # These words stop the SDK from probing /health, which could resume the sandbox.
        code, message = "unavailable", "The sandbox was not found running: it was paused"
    elif isinstance(error, engine.GuestUnavailable | engine.GuestUnresponsive):
        code = "unavailable"
    return {"code": code, "message": message}
