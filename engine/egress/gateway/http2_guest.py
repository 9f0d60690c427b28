"""Serves a guest that speaks HTTP/2. Each stream is checked as a request of its own."""

import asyncio
import contextlib
import urllib.parse

import h11
from h2.errors import ErrorCodes

from engine.egress.gateway import exchange, http2, requests
from engine.egress.gateway.http1_guest import IDLE_TIMEOUT_S
from engine.egress.gateway.http2_frames import BrokenFraming
from engine.egress.gateway.limits import MAX_OPEN_STREAMS
from engine.egress.gateway.origin_ends import Head
from engine.egress.gateway.origins import Origins
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.route import Route
from engine.egress.gateway.wire import Wire
from engine.util.hop_by_hop import Headers

# INVALID_ARGUMENT, PERMISSION_DENIED and RESOURCE_EXHAUSTED. Any other refusal is UNAVAILABLE.
_GRPC_STATUSES, _GRPC_UNAVAILABLE = {400: 3, 403: 7, 429: 8}, 14


async def serve(route: Route, wire: Wire, origins: Origins) -> None:
    loop, shares = asyncio.get_running_loop(), route.tenant.shares

    def review() -> None:
        if not (connection.has_ended or idle.expired()):
            rest_s = 0 if connection.ending else IDLE_TIMEOUT_S
            idle.reschedule(None if connection.channels else loop.time() + rest_s)

    def on_request(channel: http2.Channel) -> None:
        def on_end(_: asyncio.Task[None]) -> None:
            shares.open_streams -= 1
            channel.close()

        shares.open_streams += 1
        task = streams.create_task(_serve_stream(route, origins, channel))
        task.add_done_callback(on_end)
        channel.on_cut = task.cancel
        review()

    connection, code = http2.Connection(wire, shares, review, on_request), ErrorCodes.NO_ERROR
    async with asyncio.TaskGroup() as streams:
        try:
            async with asyncio.timeout(IDLE_TIMEOUT_S) as idle:
                await connection.receive()
        except OSError:  # A timeout too.
            pass
        except BrokenFraming as error:
            route.audit("request", False, "malformed_request", str(error))
            code = ErrorCodes.PROTOCOL_ERROR
        except http2.TooManyResets:
            route.audit("request", False, "too_many_resets", "streams are reset too often")
            code = ErrorCodes.ENHANCE_YOUR_CALM
    origins.abort()
    connection.say_goodbye(code)
    await wire.close()


async def _serve_stream(route: Route, origins: Origins, channel: http2.Channel) -> None:
    try:
        if route.tenant.shares.open_streams > MAX_OPEN_STREAMS:
            raise Refused(429, "too_many_streams", f"{MAX_OPEN_STREAMS} are open in this sandbox")
        await exchange.carry(route, origins, _Request(channel))
    except Refused as refusal:
        route.audit("request", False, refusal.reason, str(refusal))
        if isinstance(refusal, exchange.Unanswered):
            channel.close(refusal.code)
        else:
            with contextlib.suppress(OSError):
                await _refuse(channel, refusal)
    except http2.StreamCut as cut:
        # With no error code, a body that was cut short could look whole.
        channel.close(cut.code or ErrorCodes.INTERNAL_ERROR)
    except (OSError, h11.ProtocolError):
        channel.close(ErrorCodes.INTERNAL_ERROR)


async def _refuse(channel: http2.Channel, refusal: Refused) -> None:
    asked = dict(channel.headers or ())
    headers = [(b":status", b"%d" % refusal.status), (b"x-egress-reason", refusal.reason.encode())]
    if requests.is_grpc(asked.get(b"content-type", b"")):  # Its clients show no body.
        start = (
            [] if channel.has_sent_headers else [*headers, (b"content-type", b"application/grpc")]
        )
        status = [
            (b"grpc-status", b"%d" % _GRPC_STATUSES.get(refusal.status, _GRPC_UNAVAILABLE)),
            (b"grpc-message", urllib.parse.quote(refusal.explanation, " '():,").encode()),
        ]
        channel.send_headers([*start, *status], ends=True)
        return
    if channel.has_sent_headers:
        channel.close(ErrorCodes.INTERNAL_ERROR)
        return
    channel.send_headers([*headers, (b"content-type", b"text/plain")], ends=False)
    if asked.get(b":method") != b"HEAD":
        await channel.write(f"{refusal.explanation}\n".encode())
    await channel.finish([])


class _Request:
    def __init__(self, channel: http2.Channel) -> None:
        self._channel = channel
        self.request = requests.from_http2(channel.headers or [], ends=channel.headers_only)
        length = dict(self.request.headers).get(b"content-length")
        self._missing_bytes = None if length is None else int(length)

    @property
    def trailers(self) -> Headers:
        return self._channel.trailers

    async def invite_body(self) -> None:
        if dict(self.request.headers).get(b"expect", b"").lower() == b"100-continue":
            self._channel.send_headers([(b":status", b"100")], ends=False)
            self._channel.has_sent_headers = False

    async def read(self) -> bytes:
        data = await self._channel.read()
        if self._missing_bytes is not None:  # h2 overlooks a short body that ends in trailers.
            self._missing_bytes -= len(data)
            if self._missing_bytes < 0 or (self._missing_bytes and not data):
                raise Refused(400, "malformed_request", "the body is not of its stated length")
        return data

    async def watch(self) -> None:
        await asyncio.Event().wait()  # A reset cancels the stream's task.

    async def respond(self, head: Head) -> None:
        headers = [(b":status", b"%d" % head.status), *head.headers]
        self._channel.send_headers(headers, ends=head.ends)

    async def write(self, data: bytes) -> None:
        await self._channel.write(data)

    async def finish(self, trailers: Headers) -> None:
        await self._channel.finish(trailers)
