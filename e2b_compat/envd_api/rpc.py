"""Connect RPC: one call, and the two ways to answer it."""

import asyncio
import base64
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple, TypeVar

from starlette.requests import Request
from starlette.types import Send

import engine
from e2b_compat.envd_api import failures
from e2b_compat.envd_api.codecs import JSON, Codec, ProtobufCodec
from e2b_compat.envd_api.compression import inflate
from e2b_compat.envd_api.envelopes import (
    END,
    MAX_MESSAGE_BYTES,
    EnvelopeReader,
    RpcError,
    envelope,
    envelope_length,
    wrap,
)
from e2b_compat.http import bodies, requests
from e2b_compat.http.budget import SMALL_BYTES, Claim
from e2b_compat.http.errors import Abort
from e2b_compat.http.requests import read_body, stream_body
from e2b_compat.services.guests import Guests
from e2b_compat.services.reach import Target

_KEEPALIVE_S = 90
_MAX_TIMEOUT_MS = 10**10
_BUFFERED_BYTES = 256 * 1024
_T = TypeVar("_T")


class Rpc:
    def __init__(
        self, request: Request, sandbox: Target, guest: engine.Guest, guests: Guests | None = None
    ) -> None:
        self.request, self.sandbox, self.guest, self._guests = request, sandbox, guest, guests
        self._type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        binary = self._type in (ProtobufCodec.unary_type, ProtobufCodec.stream_type)
        self.codec: Codec = ProtobufCodec(request.scope["path"]) if binary else JSON
        self._gzip = False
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

    def negotiate(self, *, streaming: bool) -> None:
        """Check that the request's encoding suits its method."""
        if self._type != (self.codec.stream_type if streaming else self.codec.unary_type):
            kind = "application/connect+" if streaming else "application/"
            problem = f"this method takes the content type {kind}json or {kind}proto"
            raise RpcError("invalid_argument", problem)
        headers = self.request.headers
        encoding = headers.get("content-encoding", "identity")
        if streaming:
            if encoding != "identity":
                raise RpcError("unimplemented", "a stream can compress only each message")
            encoding = headers.get("connect-content-encoding", "identity")
        if encoding not in ("identity", "gzip"):
            raise RpcError("unimplemented", "the supported encodings are gzip and identity")
        self._gzip = encoding == "gzip"

    async def describe(self, error: Exception) -> dict[str, str]:
        if type(error) is engine.GuestUnavailable and self.guest.ended and self._guests:
            with contextlib.suppress(engine.EngineError):
                now = await self._guests.find(self.sandbox.id)
                return failures.describe_ending(error, now, self.request.headers)
        return failures.describe(error)

    async def message(self, kind: type[_T]) -> _T:
        """Read the request's only message."""
        enveloped, compressed = self._type == self.codec.stream_type, self._gzip
        length_of = envelope_length if enveloped else None
        body = await read_body(self.request, MAX_MESSAGE_BYTES + 5, length_of)
        if enveloped:
            reader = EnvelopeReader(allow_compressed=self._gzip)
            body, compressed = next(reader.feed(body), b""), reader.compressed
            reader.finish()
        if compressed:
            body = await inflate(body, self.request.scope.get("claim"))
        return self.codec.decode(body, kind)

    async def messages(self, kind: type[_T]) -> AsyncIterator[_T]:
        """Yield a stream's messages. Drop each before asking for the next, to free its room."""
        reader = EnvelopeReader(allow_compressed=self._gzip)
        chunks = stream_body(self.request, idle_s=None)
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
            for data in reader.feed(chunk):
                if reader.compressed:
                    data = await inflate(data, claim)
                message = self.codec.decode(data, kind)
                del data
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
    begun, body, content_type = False, bytearray(), rpc.codec.unary_type.encode()
    try:
        rpc.negotiate(streaming=False)
        async with rpc.deadline:
            rpc.limit_to(rpc.remaining_s)
            reply = await method(rpc)
            if isinstance(reply, Listing):
                async with contextlib.aclosing(_encode_listing(reply, rpc.codec)) as pieces:
                    async for piece in pieces:
                        body += piece
                        engine.buffers.note("request", 2 * len(body))
                        if len(body) > _BUFFERED_BYTES:
                            if not begun:
                                await bodies.begin(send, 200, [(b"content-type", content_type)])
                            begun = True
                            await bodies.write(send, bytes(body))
                            body.clear()
            else:
                body += rpc.codec.encode(reply)
        status = 200
    except failures.FAILURES as error:
        if begun:
            raise Abort from error
        failure, content_type = await rpc.describe(error), JSON.unary_type.encode()
        status, body = failures.STATUSES[failure["code"]], bytearray(JSON.encode(failure))
    if not begun:
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        await bodies.begin(send, status, headers)
    await bodies.write(send, bytes(body), last=True)


async def answer_stream(rpc: Rpc, method: StreamMethod, send: Send) -> None:
    stream, end = _Stream(send, rpc.codec, method.keepalive), {}
    try:
        rpc.negotiate(streaming=True)
        asked_s = rpc.number("keepalive-ping-interval", 0)
        stream.interval_s = min(max(asked_s or _KEEPALIVE_S, 1), 3600)
        async with rpc.deadline, contextlib.aclosing(method.events(rpc)) as messages:
            rpc.limit_to(rpc.remaining_s)
            async for message in messages:
                await stream.emit(message)
    except failures.FAILURES as error:
        end = {"error": await rpc.describe(error)}
    finally:
        stream.stop_keeping_alive()
    await stream.emit(end, END)


class _Stream:
    """A streamed reply. After its first message, pings fill any silence of `interval_s`."""

    def __init__(self, send: Send, codec: Codec, keepalive: object) -> None:
        self._send, self._codec, self._keepalive = send, codec, keepalive
        self.interval_s: float = _KEEPALIVE_S
        self._last_sent = 0.0
        # A timer until the first ping is due: most streams end sooner, and a task costs more.
        self._pinging: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def emit(self, message: object, flag: int = 0) -> None:
        # A stream's last message is JSON, whatever the others are.
        data = envelope(message, END) if flag == END else wrap(self._codec.encode(message))
        if not self._last_sent:
            content_type = self._codec.stream_type.encode()
            await bodies.begin(self._send, 200, [(b"content-type", content_type)])
            if self._keepalive and flag != END:
                loop = asyncio.get_running_loop()
                self._pinging = loop.call_later(self.interval_s, self._start_pinging)
        self._last_sent = time.monotonic()
        await bodies.write(self._send, data, last=flag == END)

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


async def _encode_listing(listing: Listing, codec: Codec) -> AsyncGenerator[bytes]:
    empty = True
    async with contextlib.aclosing(listing.batches) as batches:
        async for batch in batches:
            if batch:
                yield codec.encode_items(listing.key, batch, first=empty)
                empty = False
    yield codec.end_items(listing.key, empty=empty)
