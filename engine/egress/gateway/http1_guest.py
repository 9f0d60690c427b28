"""Serves a guest that speaks HTTP/1.1, one request at a time."""

import asyncio
import contextlib
import http
from typing import Any

import h11

from engine.egress.gateway import exchange
from engine.egress.gateway.origin_ends import EVENTS_PER_TURN, Head, Http1Origin
from engine.egress.gateway.origins import Origins
from engine.egress.gateway.requests import Refused, RequestParser
from engine.egress.gateway.route import Route
from engine.egress.gateway.wire import Wire
from engine.util import buffering
from engine.util.hop_by_hop import Headers

IDLE_TIMEOUT_S = 300
_PHRASES = {status.value: status.phrase.encode() for status in http.HTTPStatus}


def refusal_response(refusal: Refused) -> bytes:
    body = f"{refusal.explanation}\n".encode()
    head = (
        f"HTTP/1.1 {refusal.status} {http.HTTPStatus(refusal.status).phrase}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"X-Egress-Reason: {refusal.reason}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


async def serve(route: Route, wire: Wire, origins: Origins) -> None:
    pipelined = b""
    try:
        while True:
            guest = _Request(wire, pipelined)
            await guest.receive()
            if tunnel := await exchange.carry(route, origins, guest):
                await _tunnel(guest, tunnel)
                break
            if set(guest.http.states.values()) != {h11.DONE}:
                break
            pipelined = guest.http.trailing_data[0]
    except Refused as refusal:
        route.audit("request", False, refusal.reason, str(refusal))
        origins.abort()
        if guest.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        await wire.write(refusal_response(refusal))
    except EOFError:
        pass
    await wire.close()


class _Request:
    request: h11.Request

    def __init__(self, wire: Wire, pipelined: bytes) -> None:
        self.wire, self._parser = wire, RequestParser()
        self.http = self._parser.http
        self.trailers: Headers = []  # A guest's own are dropped, like its chunk extensions.
        self._events, self._chunked = 0, False
        if pipelined:
            self._parser.feed(pipelined)

    async def receive(self) -> None:
        async with asyncio.timeout(IDLE_TIMEOUT_S):
            self.request = await self._next_event()
        buffering.note("request", len(self.request.headers) * buffering.PARSED_ITEM_BYTES)

    async def invite_body(self) -> None:
        if self.http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))

    async def read(self) -> bytes:
        if self.http.their_state is not h11.SEND_BODY:
            return b""
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def watch(self) -> None:
        while not self.wire.lost:
            await asyncio.sleep(1)
        raise ConnectionResetError

    async def respond(self, head: Head) -> None:
        kind = h11.InformationalResponse if head.status == 101 else h11.Response
        reason = head.reason or _PHRASES.get(head.status, b"")
        has_length = any(name.lower() == b"content-length" for name, _ in head.headers)
        self._chunked = self.request.http_version == b"1.1" and not (has_length or head.ends)
        await self._send(kind(status_code=head.status, headers=head.headers, reason=reason))

    async def write(self, data: bytes) -> None:
        if data:  # An empty chunk would end the body.
            await self._send(h11.Data(data))

    async def finish(self, trailers: Headers) -> None:
        await self._send(h11.EndOfMessage(headers=trailers if self._chunked else []))

    async def _send(self, event: h11.Event) -> None:
        await self.wire.write(self.http.send(event))

    async def _next_event(self) -> Any:
        self._events += 1
        if self._events % EVENTS_PER_TURN == 0:
            await asyncio.sleep(0)
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            if not (data := await self.wire.read()):
                raise EOFError
            self._parser.feed(data)
        return event


async def _tunnel(guest: _Request, origin: Http1Origin) -> None:
    async def copy(early: bytes, source: Wire, sink: Wire) -> None:
        with contextlib.suppress(OSError):
            await sink.write(early)
            while data := await source.read():
                await sink.write(data)

    copies = [
        asyncio.create_task(copy(guest.http.trailing_data[0], guest.wire, origin.wire)),
        asyncio.create_task(copy(origin.http.trailing_data[0], origin.wire, guest.wire)),
    ]
    try:
        done, _ = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in copies:
            task.cancel()
    await origin.wire.close()
