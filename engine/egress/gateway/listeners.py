"""One sandbox's sockets, and everything that has come in through them."""

import asyncio
import contextlib
import logging
import resource
import socket
import traceback
from collections.abc import Coroutine
from typing import Any, ClassVar

from engine.egress.gateway import dns_service, sockets
from engine.egress.gateway.datagrams import Datagrams
from engine.egress.gateway.flow import serve_flow
from engine.egress.gateway.route import Route
from engine.egress.gateway.tenant import MAX_LOOKUPS, Tenant
from engine.util import buffering
from engine.util.nonblocking import readable

MAX_FLOWS = 512
_ASSURED_FLOWS = 16  # What every sandbox still gets when the gateway is nearly full.
BUFFER_LIMIT_BYTES = 1536 * 1024 * 1024  # Its cgroup allows 2 GiB.
_FLOW_BYTES = 32 * 1024
_MAX_QUERIES = 4 * MAX_LOOKUPS
_log = logging.getLogger(__name__)


class Listeners:
    """Serves one sandbox's sockets. Whatever comes in on them is that sandbox's traffic."""

    _all_flows: ClassVar[int] = 0
    _ledger: ClassVar[buffering.Ledger] = buffering.Ledger(BUFFER_LIMIT_BYTES)

    def __init__(
        self,
        tenant: Tenant,
        tcp: socket.socket,
        udp: socket.socket,
        datagrams: Datagrams | None = None,
    ) -> None:
        """`udp` gets the guest's DNS, and `datagrams` has its other UDP and its pings."""
        self.tenant, self._tcp, self._udp, self._datagrams = tenant, tcp, udp, datagrams
        self._flows: dict[asyncio.Task[None], Route] = {}
        self._queries: set[asyncio.Task[None]] = set()
        tcp.setblocking(False)
        udp.setblocking(False)
        self._loops = [_spawn(self._accept()), _spawn(self._receive())]

    async def cut_revoked(self) -> None:
        if self._datagrams:
            self._datagrams.cut_revoked()
        revoked = {
            task: route
            for task, route in self._flows.items()
            if route.revoked() or route.port == 53
        }
        for route in revoked.values():
            route.audit("connection", False, "revoked", "the policy changed")
        await _cancel([*revoked, *self._queries])

    async def close(self) -> None:
        if self._datagrams:
            self._datagrams.close()
        await _cancel([*self._loops, *self._flows, *self._queries])
        self._tcp.close()
        self._udp.close()

    async def _accept(self) -> None:
        while True:
            await readable(self._tcp)
            try:
                guest = sockets.prepare(self._tcp.accept()[0])
            except BlockingIOError:
                continue
            except OSError:  # Out of descriptors.
                await asyncio.sleep(0.1)
                continue
            self._begin(guest)

    def _begin(self, guest: socket.socket) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            guest.close()
            account.close()
            del self._flows[task]
            Listeners._all_flows -= 1

        def cut_off() -> None:
            detail = "the gateway's buffers are full, and this sandbox holds the most"
            route.audit("connection", False, "too_many_connections", detail)
            task.cancel()

        async def serve() -> None:
            account.make_current()
            self._ledger.make_room()
            await serve_flow(route, guest)

        route = Route(self.tenant, *guest.getsockname())
        crowded = Listeners._all_flows > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        if len(self._flows) >= (_ASSURED_FLOWS if crowded else MAX_FLOWS):
            route.audit("connection", False, "too_many_connections", f"{len(self._flows)} are open")
            guest.close()
            return
        account = buffering.Account(self._ledger, _FLOW_BYTES, cut_off, self.tenant)
        task = _spawn(serve())
        self._flows[task] = route
        Listeners._all_flows += 1
        task.add_done_callback(on_end)

    async def _receive(self) -> None:
        while True:
            await readable(self._udp)
            with contextlib.suppress(OSError):
                packet, control, _, peer = self._udp.recvmsg(dns_service.MAX_QUERY_BYTES + 1, 64)
                if len(self._queries) < _MAX_QUERIES:
                    asked = socket.inet_ntoa(sockets.PKTINFO.unpack(control[0][2])[2])
                    task = _spawn(self._answer(packet, asked, peer))
                    self._queries.add(task)
                    task.add_done_callback(self._queries.discard)

    async def _answer(self, packet: bytes, asked: str, peer: tuple[str, int]) -> None:
        if reply := await dns_service.answer(self.tenant, packet, asked, 512):
            sockets.send_as(self._udp, asked, reply, peer)


def _spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    def report(task: asyncio.Task[None]) -> None:
        if error := None if task.cancelled() else task.exception():
            # Without the error's message, which could quote a secret.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("Traceback of a %s in the gateway:\n%s", type(error).__name__, frames)

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    return task


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
        await asyncio.sleep(0)  # Transports close on the next turn.
