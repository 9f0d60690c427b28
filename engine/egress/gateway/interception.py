"""Takes over a guest's connection, so that each request is checked and written out afresh."""

import asyncio
import contextlib
import socket

import h11

from engine.egress.gateway import http1_guest, http2_guest, leaves
from engine.egress.gateway.http1_guest import refusal_response as refusal_response
from engine.egress.gateway.origins import Origins
from engine.egress.gateway.route import Route
from engine.egress.gateway.wire import Wire
from engine.egress.policy import HTTPS


async def intercept(route: Route, sock: socket.socket) -> None:
    assert route.name
    tls = None
    if route.port == HTTPS:
        await route.tenant.handshakes.wait()
        tls = leaves.for_guest(route.tenant.plan.authority, route.name)
    try:
        # The transport closes the descriptor that it is given.
        guest = await Wire.open(socket.socket(fileno=sock.detach()), "guest", tls)
    except OSError:
        detail = "the client broke off TLS; it may not trust the gateway's CA"
        route.audit("connection", False, "guest_tls_failed", detail)
        return
    serve = http2_guest.serve if guest.speaks_http2 else http1_guest.serve
    async with asyncio.TaskGroup() as tasks:
        origins = Origins(route, route.name, tasks, offer_http2=guest.speaks_http2)
        try:
            with contextlib.suppress(OSError, h11.ProtocolError):
                await serve(route, guest, origins)
        finally:
            guest.abort()
            origins.abort()
