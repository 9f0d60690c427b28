"""The connections to one site that serve one connection of a guest. None is shared any further."""

import asyncio
import contextlib
import ssl

from engine.egress.gateway import http2, leaves
from engine.egress.gateway.http2_frames import BrokenFraming
from engine.egress.gateway.origin_ends import Http1Origin, Http2Origin
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.route import Route
from engine.egress.gateway.wire import Signal, Wire
from engine.egress.policy import HTTPS

MAX_CONNECTIONS = 32  # For the streams of one guest connection, to a site that has only HTTP/1.1.
_GREETING_TIMEOUT_S = 30


class Origins:
    """Speaks the guest's version of HTTP to the site where it can, and else the other."""

    def __init__(
        self, route: Route, name: str, tasks: asyncio.TaskGroup, *, offer_http2: bool
    ) -> None:
        self._route, self._name, self._tasks = route, name, tasks
        self._offer_http2, self._only_http1 = offer_http2, False
        self._slots: dict[int, Wire | None] = {}  # None while it is dialled.
        self._idle: list[Wire] = []
        self._shared: dict[http2.Connection, asyncio.Task[None]] = {}
        self._changed = Signal()

    async def take(self) -> Http1Origin | Http2Origin:
        """Return the means for one request, which must be begun before anything is awaited."""
        while True:
            if shared := next((each for each in self._shared if not each.ending), None):
                if shared.has_room:
                    return Http2Origin(shared)
            elif self._idle:
                if not (wire := self._idle.pop()).closed:
                    return Http1Origin(wire, self._take_back)
                self._drop(wire)
                continue
            # Until the site is known to need one for each request, one connection may do for all.
            elif (self._only_http1 or None not in self._slots.values()) and self._claim_slot():
                if origin := await self._add():
                    return origin
                continue
            await self._changed.wait()

    def abort(self) -> None:
        for reading in self._shared.values():
            reading.cancel()
        for wire in list(filter(None, self._slots.values())):
            self._drop(wire)

    def _claim_slot(self) -> bool:
        extras = self._route.tenant.shares.extra_connections
        return not self._slots or (len(self._slots) < MAX_CONNECTIONS and extras.claim())

    def _free_slot(self, slot: int) -> None:
        del self._slots[slot]
        if self._slots:
            self._route.tenant.shares.extra_connections.release()
        self._changed.send()

    async def _add(self) -> Http1Origin | None:
        """Dial the site. A connection of HTTP/2 is not returned, since all requests share it."""
        slot = min(set(range(MAX_CONNECTIONS)) - self._slots.keys())
        self._slots[slot] = None
        try:
            wire = self._slots[slot] = await self._connect(f"origin {slot}")
        except BaseException:
            self._free_slot(slot)
            raise
        self._only_http1 = not wire.speaks_http2
        if self._only_http1:
            self._changed.send()
            return Http1Origin(wire, self._take_back)
        shared = http2.Connection(wire, self._route.tenant.shares, self._review)
        self._shared[shared] = self._tasks.create_task(self._listen(shared))
        while not (shared.greeted or shared.ending):
            await self._changed.wait()
        if shared.ending and shared.is_unused:
            raise Refused(502, "bad_upstream_reply", f"{self._name} ended HTTP/2 at its start")
        return None

    async def _connect(self, label: str) -> Wire:
        await self._route.tenant.handshakes.wait()
        sock = await self._route.dial()
        tls = leaves.for_origin(http2=self._offer_http2) if self._route.port == HTTPS else None
        try:
            return await Wire.open(sock, label, tls, self._name)
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message
        except OSError as error:
            if "no application protocol" in str(error) and not self._offer_http2:
                self._offer_http2 = True
                return await self._connect(label)
            why = "the handshake failed"
        raise Refused(502, "upstream_tls_failed", f"cannot verify {self._name}: {why}")

    async def _listen(self, shared: http2.Connection) -> None:
        def give_up() -> None:
            if not shared.greeted:
                shared.wire.abort()

        timer = asyncio.get_running_loop().call_later(_GREETING_TIMEOUT_S, give_up)
        try:
            with contextlib.suppress(OSError, BrokenFraming):
                await shared.receive()
        finally:
            timer.cancel()
            del self._shared[shared]
            self._drop(shared.wire)

    def _review(self) -> None:
        for shared in self._shared:
            if shared.ending and not shared.channels:
                shared.wire.abort()
        self._changed.send()

    def _take_back(self, origin: Http1Origin) -> None:
        self._offer_http2 |= origin.answered_in_http2
        if origin.reusable:
            self._idle.append(origin.wire)
            self._changed.send()
        else:
            self._drop(origin.wire)

    def _drop(self, wire: Wire) -> None:
        wire.abort()
        for slot in [slot for slot, each in self._slots.items() if each is wire]:
            self._free_slot(slot)
