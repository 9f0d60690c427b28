"""One request to an origin and its response, in either version of HTTP."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import h11
from h2.errors import ErrorCodes

from engine.egress.gateway import http2, requests
from engine.egress.gateway.http2_frames import begins_http2
from engine.egress.gateway.sniffing import MAX_HEAD_BYTES
from engine.egress.gateway.wire import Wire
from engine.util.hop_by_hop import Headers, end_to_end

EVENTS_PER_TURN = 16  # One read may hold thousands of tiny chunks.


class Head(NamedTuple):
    """The start of a response. With `ends`, nothing follows it."""

    status: int
    headers: Headers
    reason: bytes = b""
    ends: bool = False


class Http1Origin:
    def __init__(self, wire: Wire, give_back: Callable[["Http1Origin"], None]) -> None:
        self.wire, self._give_back = wire, give_back
        self.http = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        self.trailers: Headers = []
        self.answered_in_http2 = self._has_answered = self._asked_for_head = False
        self._events = 0

    @property
    def reusable(self) -> bool:
        return set(self.http.states.values()) == {h11.DONE} and not self.http.trailing_data[0]

    def begin(self, request: h11.Request, *, takes_trailers: bool) -> None:
        self._asked_for_head = request.method == b"HEAD"
        self.wire.put(self.http.send(request))

    async def write(self, data: bytes) -> None:
        await self.wire.write(self.http.send(h11.Data(data)))

    async def finish(self, trailers: Headers) -> None:
        """Trailers are left out, since some servers of HTTP/1.1 merge them into the headers."""
        await self.wire.write(self.http.send(h11.EndOfMessage()))

    async def head(self) -> Head:
        while (head := await self._next_event()).status_code < 200 and head.status_code != 101:
            pass
        ends = head.status_code in (204, 304) or (self._asked_for_head and head.status_code != 101)
        if ends:
            await self.read()
        return Head(head.status_code, list(head.headers.raw_items()), head.reason, ends)

    async def read(self) -> bytes:
        if isinstance(event := await self._next_event(), h11.Data):
            return bytes(event.data)
        self.trailers = list(event.headers.raw_items())
        return b""

    def release(self) -> None:
        self._give_back(self)

    async def _next_event(self) -> Any:
        self._events += 1
        if self._events % EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
        while (event := self.http.next_event()) is h11.NEED_DATA:
            data = await self.wire.read()
            if not self._has_answered and begins_http2(data):
                self.answered_in_http2 = True
                raise http2.StreamCut(ErrorCodes.REFUSED_STREAM)
            self._has_answered = True
            self.http.receive_data(data)
        return event


class Http2Origin:
    def __init__(self, connection: http2.Connection) -> None:
        self._channel = connection.open()
        self.read, self.write = self._channel.read, self._channel.write
        self.finish, self.release = self._channel.finish, self._channel.close

    @property
    def trailers(self) -> Headers:
        return list(h11.EndOfMessage(headers=self._channel.trailers).headers)  # So they are valid.

    def begin(self, request: h11.Request, *, takes_trailers: bool) -> None:
        headers = [
            (b":method", request.method),
            (b":scheme", b"https"),
            (b":authority", dict(request.headers)[b"host"]),
            (b":path", request.target),
            *(pair for pair in end_to_end(request.headers) if pair[0] != b"host"),
            *([(b"te", b"trailers")] if takes_trailers else []),
        ]
        self._channel.send_headers(headers, ends=not requests.has_body(request))

    async def head(self) -> Head:
        fields = await self._channel.await_headers()
        status, headers = dict(fields[:1]).get(b":status", b""), fields[1:]
        if not (len(status) == 3 and status.isdigit()):
            raise http2.StreamCut(ErrorCodes.PROTOCOL_ERROR)
        h11.Response(status_code=int(status), headers=headers)  # Raises if any is invalid.
        return Head(int(status), headers, ends=self._channel.headers_only)
