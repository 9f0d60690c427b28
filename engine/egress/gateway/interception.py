"""Carries a connection one HTTP request at a time, each checked and written out afresh."""

import asyncio
import base64
import contextlib
import hashlib
import http
import socket
import ssl
from typing import Any

import h11

from engine.egress.gateway import leaves, requests
from engine.egress.gateway.masking import Masker
from engine.egress.gateway.requests import Refused, RequestParser
from engine.egress.gateway.route import Route
from engine.egress.gateway.sniffing import MAX_HEAD_BYTES
from engine.egress.gateway.sockets import MeteredReader, Stream
from engine.egress.policy import HTTPS
from engine.util import buffering
from engine.util.hop_by_hop import end_to_end

_HANDSHAKE_TIMEOUT_S = 30
_IDLE_TIMEOUT_S = 300
_EVENTS_PER_TURN = 16
_SESSION_BYTES = 256 * 1024
_WEBSOCKET_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def refusal_response(refusal: Refused) -> bytes:
    body = f"Refused by the sandbox's egress gateway ({refusal.reason}): {refusal}\n".encode()
    head = (
        f"HTTP/1.1 {refusal.status} {http.HTTPStatus(refusal.status).phrase}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"X-Egress-Reason: {refusal.reason}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


async def intercept(route: Route, sock: socket.socket) -> None:
    assert route.name
    buffering.note("session", _SESSION_BYTES)
    tls: dict[str, Any] = {}
    if route.port == HTTPS:
        await route.tenant.handshakes.wait()
        context = leaves.for_guest(route.tenant.plan.authority, route.name)
        tls = {"ssl": context, "ssl_handshake_timeout": _HANDSHAKE_TIMEOUT_S}
    loop, reader = asyncio.get_running_loop(), MeteredReader("upward")
    protocol = asyncio.StreamReaderProtocol(reader)
    try:
        # The transport closes the descriptor that it is given.
        sock = socket.socket(fileno=sock.detach())
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, **tls)
    except OSError:
        detail = "the client broke off TLS; it may not trust the gateway's CA"
        route.audit("connection", False, "guest_tls_failed", detail)
        return
    session = _Session(
        route,
        route.name,
        Stream(sock, reader, asyncio.StreamWriter(transport, protocol, reader, loop)),
    )
    try:
        with contextlib.suppress(h11.ProtocolError):
            await session.run()
    finally:
        session.abort()


class _Session:
    """Relays one guest connection's requests. Its upstream connection is never shared."""

    def __init__(self, route: Route, name: str, guest: Stream) -> None:
        self._route, self._name, self._guest = route, name, guest
        self._upstream: Stream | None = None
        self._parser, self._client = RequestParser(), h11.Connection(h11.CLIENT)
        self._events = 0

    def abort(self) -> None:
        self._guest.abort()
        self._drop_upstream()

    async def run(self) -> None:
        try:
            while await self._exchange():
                pipelined, self._parser = self._parser.http.trailing_data[0], RequestParser()
                self._parser.feed(pipelined)
        except Refused as refusal:
            self._route.audit("request", False, refusal.reason, str(refusal))
            self._drop_upstream()
            if self._parser.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                return
            await self._guest.write(refusal_response(refusal))
        except EOFError:
            pass
        await self._guest.close()

    async def _exchange(self) -> bool:
        """Carry one request and its response, and say whether another may follow."""
        async with asyncio.timeout(_IDLE_TIMEOUT_S):
            request: h11.Request = await self._from_guest()
        buffering.note("request", len(request.headers) * buffering.PARSED_ITEM_BYTES)
        target = requests.check(request, self._name, self._route.port)
        upstream = await self._connected()
        # Nothing is awaited from here to the write, so a replaced secret is never sent.
        tenant = self._route.tenant
        injections = tenant.policy.injections(self._name) if self._route.port == HTTPS else []
        headers, secrets = requests.upstream_headers(
            request, self._name, injections, tenant.plan.secrets
        )
        self._client = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        path = target.partition(b"?")[0][:200].decode("latin-1")
        self._route.audit(
            "request",
            True,
            "injected" if injections else "host_matches",
            f"{request.method[:20].decode()} {path}",
        )
        await upstream.write(
            self._client.send(h11.Request(method=request.method, target=target, headers=headers))
        )
        if self._parser.http.they_are_waiting_for_100_continue:
            await self._to_guest(h11.InformationalResponse(status_code=100, headers=[]))

        # The body is sent in a task, since the reply may come before the body ends.
        sending = asyncio.create_task(self._send_body(upstream))
        receiving = asyncio.create_task(
            self._relay_response(request, upstream, Masker(secrets), bool(secrets))
        )
        try:
            await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            switched = (
                await self._unless_guest_leaves(receiving) if sending.done() else receiving.result()
            )
        finally:
            for task in (sending, receiving):
                task.cancel()
            await asyncio.gather(sending, receiving, return_exceptions=True)
        if switched:
            await self._tunnel(upstream)
            return False
        if set(self._client.states.values()) != {h11.DONE} or self._client.trailing_data[0]:
            self._drop_upstream()
        return set(self._parser.http.states.values()) == {h11.DONE}

    async def _unless_guest_leaves(self, receiving: asyncio.Task[bool]) -> bool:
        """Wait for `receiving`, but raise if the guest disconnects first.

        Otherwise a silent origin would keep the flow open after its client has gone.
        """
        while not (await asyncio.wait([receiving], timeout=1))[0]:
            if self._guest.lost:
                raise ConnectionResetError
        return receiving.result()

    async def _connected(self) -> Stream:
        if self._upstream and not self._upstream.closed:
            return self._upstream
        self._drop_upstream()
        await self._route.tenant.handshakes.wait()
        sock, tls = await self._route.dial(), dict[str, Any]()
        if self._route.port == HTTPS:
            tls = {
                "ssl": leaves.for_upstream(),
                "server_hostname": self._name,
                "ssl_handshake_timeout": _HANDSHAKE_TIMEOUT_S,
            }
        loop, reader = asyncio.get_running_loop(), MeteredReader("downward")
        protocol = asyncio.StreamReaderProtocol(reader)
        try:
            transport, _ = await loop.create_connection(lambda: protocol, sock=sock, **tls)
        except OSError as error:
            why = (
                error.verify_message
                if isinstance(error, ssl.SSLCertVerificationError)
                else "the handshake failed"
            )
            raise Refused(
                502, "upstream_tls_failed", f"cannot verify {self._name}: {why}"
            ) from None
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        self._upstream = Stream(sock, reader, writer)
        return self._upstream

    async def _send_body(self, upstream: Stream) -> None:
        while True:
            event = await self._from_guest()
            is_data = isinstance(event, h11.Data)
            try:  # Chunk extensions and trailers are not forwarded.
                await upstream.write(
                    self._client.send(h11.Data(event.data) if is_data else h11.EndOfMessage())
                )
            except OSError:
                return  # The origin stopped reading, and its reply may say why.
            if not is_data:
                return

    async def _relay_response(
        self, request: h11.Request, upstream: Stream, masker: Masker, guarded: bool
    ) -> bool:
        """Relay the response to the guest, and return whether the connection became a WebSocket."""
        try:
            while (head := await self._from_upstream(upstream)).status_code < 200:
                if head.status_code == 101:
                    break
        except (OSError, h11.ProtocolError):
            raise Refused(502, "bad_upstream_reply", f"{self._name} gave no valid reply") from None
        buffering.note("response", len(head.headers) * buffering.PARSED_ITEM_BYTES)
        headers = [
            (masker.whole(name), masker.whole(value))
            for name, value in end_to_end(head.headers.raw_items())
        ]
        if head.status_code == 101:
            if not _accepts_websocket(request, head):
                raise Refused(502, "bad_upstream_reply", f"{self._name} switched protocols unasked")
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
            await self._to_guest(
                h11.InformationalResponse(
                    status_code=101, headers=headers, reason=b"Switching Protocols"
                )
            )
            return True
        if guarded and any(
            name == b"content-encoding" and value.lower() != b"identity"
            for name, value in head.headers
        ):
            raise Refused(502, "encoded_reply", "a compressed reply could hide an echoed secret")
        await self._to_guest(
            h11.Response(
                status_code=head.status_code, headers=headers, reason=masker.whole(head.reason)
            )
        )
        while isinstance(event := await self._from_upstream(upstream), h11.Data):
            await self._body_to_guest(masker.feed(bytes(event.data)))
        await self._body_to_guest(masker.finish())
        await self._to_guest(h11.EndOfMessage())
        return False

    async def _tunnel(self, upstream: Stream) -> None:
        async def copy(early: bytes, source: Stream, sink: Stream) -> None:
            with contextlib.suppress(OSError):
                await sink.write(early)
                while data := await source.read():
                    await sink.write(data)

        copies = [
            asyncio.create_task(copy(self._parser.http.trailing_data[0], self._guest, upstream)),
            asyncio.create_task(copy(self._client.trailing_data[0], upstream, self._guest)),
        ]
        try:
            done, _ = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in copies:
                task.cancel()
        await upstream.close()

    async def _from_guest(self) -> Any:
        await self._take_turns()
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            if not (data := await self._guest.read()):
                raise EOFError
            self._parser.feed(data)
        return event

    async def _from_upstream(self, upstream: Stream) -> Any:
        await self._take_turns()
        while (event := self._client.next_event()) is h11.NEED_DATA:
            self._client.receive_data(await upstream.read())
        return event

    async def _to_guest(self, event: h11.Event) -> None:
        await self._guest.write(self._parser.http.send(event))

    async def _body_to_guest(self, data: bytes) -> None:
        if data:  # An empty chunk would end the body.
            await self._to_guest(h11.Data(data))

    async def _take_turns(self) -> None:
        self._events += 1
        if self._events % _EVENTS_PER_TURN == 0:  # One read may hold thousands of tiny chunks.
            await asyncio.sleep(0)

    def _drop_upstream(self) -> None:
        if self._upstream:
            self._upstream.abort()
        self._upstream = None


def _accepts_websocket(request: h11.Request, response: h11.InformationalResponse) -> bool:
    key, answered = dict(request.headers).get(b"sec-websocket-key", b""), dict(response.headers)
    expected = base64.b64encode(hashlib.sha1(key + _WEBSOCKET_SALT).digest())
    upgraded = answered.get(b"upgrade", b"").lower() == b"websocket"
    return (
        requests.wants_websocket(request)
        and upgraded
        and answered.get(b"sec-websocket-accept") == expected
    )
