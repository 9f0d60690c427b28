"""Carries one request and its response, whichever version of HTTP each side speaks."""

import asyncio
import base64
import contextlib
import hashlib
from typing import Protocol

import h11
from h2.errors import ErrorCodes

from engine.egress.gateway import requests
from engine.egress.gateway.http2 import StreamCut
from engine.egress.gateway.masking import CompressedMessage, Masker, MessageMasker
from engine.egress.gateway.origin_ends import Head, Http1Origin, Http2Origin
from engine.egress.gateway.origins import Origins
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.route import Route
from engine.egress.policy import HTTPS
from engine.util import buffering
from engine.util.hop_by_hop import Headers, end_to_end

_WEBSOCKET_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_COMPRESSED = "a compressed reply could hide an echoed secret"


class GuestEnd(Protocol):
    """A guest's request, and the way to answer it."""

    request: h11.Request

    @property
    def trailers(self) -> Headers: ...

    async def invite_body(self) -> None:
        """Answer `Expect: 100-continue`."""

    async def read(self) -> bytes: ...

    async def watch(self) -> None:
        """Raise when the guest leaves. A silent origin would otherwise keep the flow open."""

    async def respond(self, head: Head) -> None: ...

    async def write(self, data: bytes) -> None: ...

    async def finish(self, trailers: Headers) -> None: ...


class Unanswered(Refused):
    """The origin reset the stream before it answered. A guest on HTTP/2 is told the same."""

    def __init__(self, name: str, code: int) -> None:
        super().__init__(502, "bad_upstream_reply", f"{name} reset the request")
        self.code = code


async def carry(route: Route, origins: Origins, guest: GuestEnd) -> Http1Origin | None:
    """Carry one request. If it became a WebSocket, return the origin's end of that."""
    assert route.name
    target = requests.check(guest.request, route.name, route.port)
    try:
        return await _Exchange(route, route.name, guest, await origins.take()).run(target)
    except Unanswered as refusal:
        # This code says that the origin has not acted on the request.
        if refusal.code != ErrorCodes.REFUSED_STREAM or requests.has_body(guest.request):
            raise
    return await _Exchange(route, route.name, guest, await origins.take()).run(target)


class _Exchange:
    def __init__(
        self, route: Route, name: str, guest: GuestEnd, origin: Http1Origin | Http2Origin
    ) -> None:
        self._route, self._name, self._guest, self._origin = route, name, guest, origin
        self._injections = route.tenant.policy.injections(name) if route.port == HTTPS else []
        self._secrets: list[bytes] = []

    async def run(self, target: bytes) -> Http1Origin | None:
        tunnel = None
        try:
            self._begin(target)
            await self._guest.invite_body()
            if await self._relay_both_ways() and isinstance(self._origin, Http1Origin):
                tunnel = self._origin
        finally:
            if not tunnel:
                self._origin.release()
        return tunnel

    def _begin(self, target: bytes) -> None:
        """Nothing is awaited here, so a replaced secret is never sent."""
        request = self._guest.request
        headers, self._secrets = requests.upstream_headers(
            request, self._name, self._injections, self._route.tenant.plan.secrets
        )
        path = target.partition(b"?")[0][:200].decode("latin-1")
        reason = "injected" if self._injections else "host_matches"
        self._route.audit("request", True, reason, f"{request.method[:20].decode()} {path}")
        self._origin.begin(
            h11.Request(method=request.method, target=target, headers=headers),
            takes_trailers=b"trailers" in dict(request.headers).get(b"te", b"").lower(),
        )

    async def _relay_both_ways(self) -> bool:
        # The reply may come before the request's body ends.
        tasks = asyncio.create_task(self._send_body()), asyncio.create_task(self._relay_response())
        sending, receiving = tasks
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            return await receiving
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_body(self) -> None:
        while data := await self._guest.read():
            try:
                await self._origin.write(data)
            except OSError:  # The origin stopped reading, and its reply may say why.
                break
        else:
            with contextlib.suppress(OSError):
                await self._origin.finish(
                    requests.upstream_trailers(self._guest.trailers, self._injections)
                )
        await self._guest.watch()

    async def _relay_response(self) -> bool:
        """Relay the response to the guest, and return whether the connection became a WebSocket."""
        head = await self._head()
        buffering.note("response", len(head.headers) * buffering.PARSED_ITEM_BYTES)
        said = {name.lower(): value for name, value in head.headers}
        masked = head._replace(
            headers=self._masked(head.headers), reason=Masker(self._secrets).whole(head.reason)
        )
        if head.status == 101:
            if not _accepts_websocket(self._guest.request, said):
                raise Refused(502, "bad_upstream_reply", f"{self._name} switched protocols unasked")
            masked.headers.extend([(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")])
            await self._guest.respond(masked)
            return True
        if self._secrets and any(
            name.lower() == b"content-encoding" and value.lower() != b"identity"
            for name, value in head.headers
        ):
            raise Refused(502, "encoded_reply", _COMPRESSED)
        await self._guest.respond(masked)
        if not head.ends:
            await self._relay_body(in_messages=requests.is_grpc(said.get(b"content-type", b"")))
        await self._guest.finish(self._masked(self._origin.trailers))
        return False

    async def _head(self) -> Head:
        try:
            return await self._origin.head()
        except StreamCut as cut:
            if cut.code != ErrorCodes.INTERNAL_ERROR:
                raise Unanswered(self._name, cut.code) from None
        except (OSError, h11.ProtocolError):
            pass
        raise Refused(502, "bad_upstream_reply", f"{self._name} gave no valid reply")

    async def _relay_body(self, *, in_messages: bool) -> None:
        masker = (MessageMasker if in_messages and self._secrets else Masker)(self._secrets)
        try:
            while data := await self._read_body():
                await self._guest.write(masker.feed(data))
        except CompressedMessage:
            raise Refused(502, "encoded_reply", _COMPRESSED) from None
        await self._guest.write(masker.finish())

    async def _read_body(self) -> bytes:
        try:
            return await self._origin.read()
        except StreamCut as cut:
            if cut.code != ErrorCodes.INTERNAL_ERROR:
                raise
        except (OSError, h11.ProtocolError):
            pass
        raise Refused(502, "bad_upstream_reply", f"{self._name} broke off its reply")

    def _masked(self, headers: Headers) -> Headers:
        mask = Masker(self._secrets).whole
        return [
            (mask(name), mask(value))
            for name, value in end_to_end(headers)
            if name.lower() != b"alt-svc"  # It leads to QUIC, where no header rule applies.
        ]


def _accepts_websocket(request: h11.Request, answered: dict[bytes, bytes]) -> bool:
    key = dict(request.headers).get(b"sec-websocket-key", b"")
    expected = base64.b64encode(hashlib.sha1(key + _WEBSOCKET_SALT).digest())
    return (
        requests.wants_websocket(request)
        and answered.get(b"upgrade", b"").lower() == b"websocket"
        and answered.get(b"sec-websocket-accept") == expected
    )
