"""One TCP connection from a guest."""

import asyncio
import contextlib
import socket

from engine.egress.gateway import dns_service, sockets
from engine.egress.gateway.interception import intercept, refusal_response
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.route import Route
from engine.egress.gateway.sniffing import MAX_HEAD_BYTES, Presented, sniff_http, sniff_tls
from engine.egress.policy import HTTP, HTTPS, Mode
from engine.util.nonblocking import readable

_SNIFFERS = {HTTP: sniff_http, HTTPS: sniff_tls}
_DNS_PORT, _DNS_IDLE_S = 53, 10
_ACCESS_DENIED_ALERT = bytes([21, 3, 3, 0, 2, 2, 49])


async def serve_flow(route: Route, guest: socket.socket) -> None:
    """Carry or refuse one connection from a guest. The caller closes `guest`."""
    with contextlib.suppress(OSError, EOFError):
        if route.port == _DNS_PORT:
            await _serve_dns(route, guest)
            return
        presented = None
        # On port 80, wait for the request even if it is denied, so that the reply can say why.
        denied = route.tenant.policy.judge(route.address, route.port, None).mode is Mode.DENY
        if route.tenant.policy.name_matters(route.address, route.port) or (
            denied and route.port == HTTP
        ):
            presented = await sockets.peek(guest, _SNIFFERS[route.port])
            route.name = presented.name
        try:
            await _carry(route, guest, presented)
        except Refused as refusal:
            route.audit("connection", False, refusal.reason, str(refusal))
            if presented is None and route.port == HTTP and route.has_proxy:
                presented = await sockets.peek(guest, sniff_http)  # A reset would not say why.
            if presented and (presented.http or presented.name):
                guest.recv(2 * MAX_HEAD_BYTES)  # Unread bytes would turn the close into a reset.
                guest.send(refusal_response(refusal) if presented.http else _ACCESS_DENIED_ALERT)
                sockets.end_gently(guest)


async def _carry(route: Route, guest: socket.socket, presented: Presented | None) -> None:
    verdict = route.judge()
    if verdict.mode is Mode.DENY:
        unlisted = (
            f"{route.name} is not in the allow list, and "
            if route.name and verdict.reason == "denied_address"
            else ""
        )
        raise Refused(403, verdict.reason, unlisted + verdict.detail)
    if route.name and not route.tenant.within_budget(route.name):
        raise Refused(403, "too_many_names", "too many different names under a wildcard")
    if verdict.mode is Mode.PASSTHROUGH and presented and presented.encrypted_hello:
        raise Refused(403, "encrypted_hello", "an encrypted hello hides the name that it is for")
    allowed = f"{verdict.mode} {verdict.detail}".strip()
    if verdict.mode is Mode.INTERCEPT:
        route.audit("connection", True, verdict.reason, allowed)
        await intercept(route, guest)
        return
    with await route.dial() as upstream:
        route.audit("connection", True, verdict.reason, allowed)
        await _splice(route, guest, upstream, named=presented is not None)


async def _splice(
    route: Route, guest: socket.socket, upstream: socket.socket, *, named: bool
) -> None:
    async def upward() -> None:
        # Learn the name anyway: a later policy may depend on it.
        if not named and route.port in _SNIFFERS:
            await readable(guest)
            route.name = (await sockets.peek(guest, _SNIFFERS[route.port])).name
            if (
                route.name
                and route.name not in route.tenant.policy.site.mirrors
                and route.revoked()
            ):
                raise ConnectionAbortedError
        await sockets.copy(guest, upstream)

    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(upward())
            directions.create_task(sockets.copy(upstream, guest))
    except* OSError:
        pass
    else:
        sockets.end_gently(guest)
        sockets.end_gently(upstream)


async def _serve_dns(route: Route, guest: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    sockets.end_gently(guest)
    while True:
        async with asyncio.timeout(_DNS_IDLE_S):
            length = int.from_bytes(await sockets.read_exactly(guest, 2))
            packet = await sockets.read_exactly(guest, length)
        # The tap's packet limit does not count queries over TCP.
        await route.tenant.handshakes.wait()
        reply = await dns_service.answer(route.tenant, packet, route.address, 65535)
        if reply is None:
            return
        await loop.sock_sendall(guest, len(reply).to_bytes(2) + reply)
