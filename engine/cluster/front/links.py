"""A front's connections to the nodes, under mutual TLS."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Callable

from engine.cluster.certificates import RENEW_AFTER_S, ClusterAuthorities, node_hostname
from engine.cluster.members import Member
from engine.errors import Unavailable
from engine.node_api import LINK_PATH, NodeApi
from engine.remote.client import Client
from engine.remote.streams import Streams, end_when_silent
from engine.util import buffering
from engine.util.tasks import outcome, watched

_CONNECT_S = 5
_MAX_IDLE, _IDLE_S = 32, 300  # A node keeps an idle connection for twice as long.


class Unreachable(Unavailable):
    """No connection to the node could be made, so it has been asked nothing."""


class NodeLink:
    """One connection carries every call of `api`, and others carry users' traffic.

    Only the first can tell a dead node from a slow reader, so its end ends them all.
    """

    def __init__(self, member: Member, context: Callable[[], ssl.SSLContext]) -> None:
        self.member, self._context = member, context
        self._open: set[asyncio.StreamWriter] = set()
        self._idle: list[tuple[float, Streams]] = []

    async def connect(self) -> "NodeLink":
        reader, writer = await self._dial()
        end_when_silent(writer)
        try:
            async with self._explaining():
                writer.write(f"GET {LINK_PATH} HTTP/1.1\r\nhost: node\r\n\r\n".encode())
                if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101"):
                    raise ConnectionRefusedError("it refused the link")
        except BaseException:
            writer.transport.abort()
            raise
        self._client = Client((reader, writer), NodeApi)
        self._client.closed.add_done_callback(lambda _: self.close())
        self.api: NodeApi = self._client.proxy
        return self

    @property
    def is_open(self) -> bool:
        return not self._client.closed.done()

    def close(self) -> None:
        self._client.close()
        self._idle.clear()
        while self._open:
            self._open.pop().transport.abort()

    async def borrow(self) -> Streams:
        """Return a connection on which to send one HTTP request. Then `give_back` or `discard`."""
        while self._idle:
            since, streams = self._idle.pop()
            alive = not (streams[0].at_eof() or streams[1].is_closing())
            if alive and time.monotonic() - since < _IDLE_S:
                return streams
            self.discard(streams)
        streams = await self._dial()
        buffering.keep_small(streams[1].transport)
        return streams

    def give_back(self, streams: Streams) -> None:
        self._idle.append((time.monotonic(), streams))
        if len(self._idle) > _MAX_IDLE:
            self.discard(self._idle.pop(0)[1])

    def discard(self, streams: Streams) -> None:
        self._open.discard(streams[1])
        streams[1].transport.abort()

    async def _dial(self) -> Streams:
        member = self.member
        async with self._explaining():
            streams = await asyncio.open_connection(
                member.address,
                member.port,
                ssl=self._context(),
                server_hostname=node_hostname(member.id),
            )
        self._open.add(streams[1])
        return streams

    @contextlib.asynccontextmanager
    async def _explaining(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_CONNECT_S):
                yield
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            why = getattr(error, "strerror", None) or "no answer"
            raise Unreachable(f"the node {self.member.name} cannot be reached: {why}") from None


class Links:
    def __init__(self, authorities: ClusterAuthorities) -> None:
        self._authorities = authorities
        self._tls, self._issued_at = authorities.for_front(), time.time()
        self._links: dict[str, NodeLink] = {}
        self._connecting: dict[str, asyncio.Task[NodeLink]] = {}

    async def to(self, member: Member) -> NodeLink:
        if (link := self._links.get(member.id)) and link.is_open:
            return link
        if member.id not in self._connecting:
            self._connecting[member.id] = watched(self._connect(member))
        return await outcome(self._connecting[member.id])

    def close(self) -> None:
        for task in self._connecting.values():
            task.cancel()
        for link in self._links.values():
            link.close()

    async def _connect(self, member: Member) -> NodeLink:
        try:
            link = await NodeLink(member, self._context).connect()
        finally:
            del self._connecting[member.id]
        self._links = {key: each for key, each in self._links.items() if each.is_open}
        self._links[member.id] = link
        return link

    def _context(self) -> ssl.SSLContext:
        if time.time() - self._issued_at > RENEW_AFTER_S:
            self._tls, self._issued_at = self._authorities.for_front(), time.time()
        return self._tls
