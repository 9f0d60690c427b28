"""A node's standing in its cluster: its heartbeat, what it is asked to do, and its departure."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from engine.cluster.members import REPORT_INTERVAL_S, Report, Wish
from engine.cluster.node.lease import Lease
from engine.errors import EngineError

_log = logging.getLogger(__name__)


async def _nothing() -> None:
    pass


class Presence:
    """It beats from before the engine exists, which then replaces the four callables."""

    def __init__(self, lease: Lease, first: Report) -> None:
        self._lease = lease
        self.outside_wish: Wish = "open"  # What Kubernetes wants.
        self.outside_closed: frozenset[tuple[str, int]] = frozenset()  # Its API servers.
        self.is_ready = False
        self.describe: Callable[[], Report] = lambda: first
        self.holds_nothing: Callable[[], bool] = lambda: False
        self.on_fenced: Callable[[], Awaitable[None]] = _nothing
        self.on_contact: Callable[[bool], None] = lambda _: None
        self._is_stopping = self._in_contact = False

    @property
    def wish(self) -> str:
        wishes = {self._lease.wish, self.outside_wish}
        return next(each for each in ("draining", "cordoned", *wishes) if each in wishes)

    @property
    def is_empty(self) -> bool:
        return self.wish == "draining" and self.holds_nothing()

    def takes_new(self) -> bool:
        return self.is_ready and not self._is_stopping and self.wish == "open"

    async def join(self) -> None:
        await self._lease.take(self._report())
        self._in_contact = True

    async def keep_beating(self) -> None:
        while True:
            await asyncio.sleep(REPORT_INTERVAL_S)
            await self.beat()

    async def beat(self) -> None:
        try:
            if not await self._lease.renew(self._report()):
                _log.error("This node has lost its lease, so it ends its sandboxes and joins again")
                self.on_contact(True)  # Whatever waits for contact must now fail, and end.
                await self.on_fenced()
                await self._lease.take(self._report())
        except EngineError as error:
            if self._in_contact:
                _log.error("Sandboxes run on, but cannot be changed: %s", error)
            self._in_contact = False
        else:
            if not self._in_contact:
                _log.info("This node is in contact with its cluster again")
            self._in_contact = True
        self.on_contact(self._in_contact)

    async def announce_stop(self) -> None:
        """Tell the fronts to wait for this node's return, and extend the lease until then."""
        self._is_stopping = True
        with contextlib.suppress(EngineError):
            await self._lease.renew(self._report())

    async def leave(self) -> None:
        """Call this last. A drained node may never return, so it keeps no lease."""
        if self.is_empty:
            with contextlib.suppress(EngineError):
                await self._lease.give_up()
        else:
            await self.announce_stop()

    def _report(self) -> Report:
        state = "drained" if self.is_empty else self.wish
        if self._is_stopping or not self.is_ready:
            state = "restarting" if self._is_stopping else "starting"
        return replace(self.describe(), state=state, knows_egress_proxies=True)
