"""The server's side of the gateway: starts it, keeps it informed, and starts it again."""

import asyncio
import collections
import contextlib
import itertools
import logging
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NamedTuple

from engine.config import EgressConfig
from engine.egress import messages, site
from engine.egress.messages import (
    Attach,
    Audit,
    Decision,
    Detach,
    Plan,
    Post,
    Posted,
    PostResult,
    Site,
    Update,
)
from engine.egress.output_filter import OutputFilter
from engine.egress.urls import parse_url
from engine.errors import HostError, InvalidRequest
from engine.host.gateway_process import GatewayProcess
from engine.records import EgressProxy
from engine.util.tasks import Tasks

_CHECK_INTERVAL_S = 3
_MIRROR_INTERVAL_S = 30
_ANSWER_TIMEOUT_S = 10
_START_TIMEOUT_S = 120
_MAX_REPORT_BYTES = 4096
_MAX_FORMER_ADDRESSES = 16
_log = logging.getLogger(__name__)


class Tenancy(NamedTuple):
    """How the gateway is to serve one VM. `plan` is asked afresh at each use."""

    owner: str
    plan: Callable[[], Plan]
    audit: Callable[[Decision], None]


Listeners = Callable[[], contextlib.AbstractContextManager[list[socket.socket]]]


class Gateway:
    """Runs the gateway. Only it holds the listening sockets, so nothing gets out without it."""

    def __init__(self, config: EgressConfig, mirrors: list[str], name: str, uid: int) -> None:
        self._config, self._process = config, GatewayProcess(name, uid)
        self._filter = OutputFilter(name, uid)
        self._mirrors: dict[str, list[str]] = {name: [] for name in mirrors}
        self._proxy_addresses: list[str] = []
        self._former_proxy_addresses: list[str] = []
        self._tenants: dict[str, tuple[Tenancy, Listeners]] = {}
        self._link: _Link | None = None
        self._tasks = Tasks()
        self.site = Site()
        self.closed: frozenset[tuple[str, int]] = frozenset()  # Takes effect within seconds.

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(asyncio.to_thread, self._filter.remove)
            stack.push_async_callback(asyncio.to_thread, self._process.stop)
            await asyncio.to_thread(self._process.stop)  # An earlier server may have left one.
            await asyncio.gather(self._resolve_mirrors(), self._resolve_proxy())
            if proxy := self._config.proxy:
                found = ", ".join(self._proxy_addresses) or "its name has no IPv4 address yet"
                _log.info("The upstream proxy is %s:%s (%s)", proxy.host, proxy.port, found)
            await self._survey()
            await self._start()
            stack.push_async_callback(self._tasks.stop_loops)
            for loop in (self._supervise, self._patrol, self._follow_mirrors, self._follow_proxy):
                self._tasks.keep(loop)
            yield

    async def attach(self, key: str, tenancy: Tenancy, listeners: Listeners) -> None:
        self._tenants[key] = tenancy, listeners
        if self._link:
            await self._attach(self._link, key)

    async def update(self, key: str) -> None:
        """Return once the VM's current plan is in force, and the flows that it forbids are cut."""
        if self._link and key in self._tenants:
            await self._link.ask(Update(key, self._tenants[key][0].plan()))

    async def update_owner(self, owner: str) -> None:
        keys = [key for key, (tenancy, _) in self._tenants.items() if tenancy.owner == owner]
        await asyncio.gather(*map(self.update, keys))

    async def detach(self, key: str) -> None:
        if self._tenants.pop(key, None) and self._link:
            await self._link.ask(Detach(key))

    async def post(self, url: str, headers: dict[str, str], body: bytes) -> PostResult:
        """Have the gateway make an HTTP request. Raise `HostError` if it ends before that does."""
        parse_url(url)
        return await self._post(url, headers, body)

    async def vet_proxy(self, proxy: EgressProxy) -> None:
        """Raise `InvalidRequest` if a sandbox's own proxy has no address that may be dialled."""
        result = await self._post(f"http://{proxy.address}", {}, b"", only_vet=True)
        if result.failure:
            raise InvalidRequest(f"the egress proxy {proxy.address} is refused: {result.message}")

    async def _post(
        self, url: str, headers: dict[str, str], body: bytes, *, only_vet: bool = False
    ) -> PostResult:
        if result := self._link and await self._link.post(url, headers, body, only_vet):
            return result
        raise HostError("the egress gateway is not running")

    def _attach(self, link: "_Link", key: str) -> Coroutine[Any, Any, None]:
        tenancy, listeners = self._tenants[key]
        with listeners() as sockets:
            return link.ask(Attach(key, tenancy.plan()), sockets)

    async def _start(self) -> None:
        control, descriptors = await asyncio.to_thread(self._process.start)
        link = _Link(
            *await asyncio.open_connection(sock=control),
            descriptors,
            self._process,
            self._on_audit,
            self._tasks,
        )
        await link.ask(self.site, timeout_s=_START_TIMEOUT_S)
        if link.reading.done():
            raise HostError("the egress gateway did not start")
        self._link = link
        await link.ask(self.site)  # It may have changed meanwhile.
        for key in list(self._tenants):
            with contextlib.suppress(KeyError, OSError):  # Detached or attached meanwhile.
                await self._attach(link, key)

    async def _supervise(self) -> None:
        try:
            while True:
                if self._link:
                    await asyncio.wait([self._link.reading])
                    _log.error(
                        "The egress gateway ended; sandboxes have no network until it is back"
                    )
                self._link = None
                try:
                    await asyncio.to_thread(self._process.stop)
                    await self._start()
                except (HostError, OSError) as error:
                    _log.error("Cannot start the egress gateway: %s", error)
                    await asyncio.sleep(_CHECK_INTERVAL_S)
        finally:
            if self._link:
                self._link.reading.cancel()
            self._link = None

    async def _patrol(self) -> None:
        """Follow the host's addresses and resolvers; notice a lost filter or a stuck gateway."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            try:
                await self._survey()
            except (HostError, OSError) as error:
                _log.error("Cannot keep the egress filter in place: %s", error)
            if self._link:
                await self._link.ask(self.site)

    async def _survey(self) -> None:
        self.site = await asyncio.to_thread(
            site.survey,
            self._config,
            dict(self._mirrors),
            self.closed,
            self._proxy_addresses,
            self._former_proxy_addresses,
        )
        await asyncio.to_thread(self._filter.ensure, self.site)

    async def _follow_mirrors(self) -> None:
        while True:
            await asyncio.sleep(_MIRROR_INTERVAL_S)
            await self._resolve_mirrors()

    async def _resolve_mirrors(self) -> None:
        async def resolve(name: str) -> None:
            self._mirrors[name] = (
                await asyncio.to_thread(site.resolve_on_host, name) or self._mirrors[name]
            )

        await asyncio.gather(*map(resolve, self._mirrors))

    async def _follow_proxy(self) -> None:
        while self._config.proxy:
            await asyncio.sleep(_MIRROR_INTERVAL_S if self._proxy_addresses else _CHECK_INTERVAL_S)
            await self._resolve_proxy()

    async def _resolve_proxy(self) -> None:
        proxy = self._config.proxy
        if proxy and (found := await asyncio.to_thread(site.resolve_on_host, proxy.host)):
            known = [*self._proxy_addresses, *self._former_proxy_addresses]
            former = [each for each in known if each not in found][:_MAX_FORMER_ADDRESSES]
            self._proxy_addresses, self._former_proxy_addresses = found, former

    def _on_audit(self, audit: Audit) -> None:
        if audit.key in self._tenants:
            self._tenants[audit.key][0].audit(audit.decision)


class _Link:
    """The connection to one run of the gateway."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        descriptors: socket.socket,
        process: GatewayProcess,
        on_audit: Callable[[Audit], None],
        tasks: Tasks,
    ) -> None:
        self._writer, self._descriptors, self._process = writer, descriptors, process
        self._waiting: collections.deque[asyncio.Future[None]] = collections.deque()
        self._posts: dict[int, asyncio.Future[PostResult]] = {}
        self._numbers = itertools.count()
        self.reading = tasks.spawn(self._read(reader, on_audit))

    def ask(
        self,
        command: messages.Command,
        sockets: list[socket.socket] | None = None,
        timeout_s: float = _ANSWER_TIMEOUT_S,
    ) -> Coroutine[Any, Any, None]:
        """Send a command now, and return a coroutine that waits until it is in force.

        The wait also ends if the gateway dies. Either way, nothing that it forbids gets out.
        """
        applied = asyncio.get_running_loop().create_future()
        if not self._writer.is_closing():
            if sockets:
                socket.send_fds(self._descriptors, [b"."], [each.fileno() for each in sockets])
            self._waiting.append(applied)
            self._writer.write(messages.encode(command))
        return self._await(applied, timeout_s)

    async def post(
        self, url: str, headers: dict[str, str], body: bytes, only_vet: bool
    ) -> PostResult | None:
        if self._writer.is_closing():
            return None
        number = next(self._numbers)
        result = self._posts[number] = asyncio.get_running_loop().create_future()
        try:
            self._writer.write(messages.encode(Post(number, url, headers, body, only_vet)))
            either: list[asyncio.Future[Any]] = [result, self.reading]
            timeout_s = messages.POST_TIMEOUT_S + _ANSWER_TIMEOUT_S
            await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._posts.pop(number, None)
        return result.result() if result.done() else None

    async def _await(self, applied: asyncio.Future[None], timeout_s: float) -> None:
        either: list[asyncio.Future[None]] = [applied, self.reading]
        done, _ = await asyncio.wait(either, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            self._writer.transport.abort()
            await asyncio.wait([self.reading])

    async def _read(self, reader: asyncio.StreamReader, on_audit: Callable[[Audit], None]) -> None:
        try:
            with contextlib.suppress(EOFError):
                while True:
                    report = await messages.receive(reader, messages.REPORTS, _MAX_REPORT_BYTES)
                    if isinstance(report, Audit):
                        on_audit(report)
                    elif isinstance(report, Posted):
                        if result := self._posts.pop(report.number, None):
                            result.set_result(report.result)
                    elif self._waiting:
                        self._waiting.popleft().set_result(None)
            await asyncio.to_thread(self._process.stop)
        finally:
            self._writer.transport.abort()
            self._descriptors.close()
