"""TLS to a proxy, behind a plain socket: one end of a pair, whose other end a task serves.

The plain socket behaves as one from `sockets.prepare` does. Each direction ends separately, and a
cut at either end reaches the other as a reset.
"""

import asyncio
import contextlib
import functools
import select
import socket
import ssl
import weakref

from engine.egress.gateway import leaves, sockets
from engine.util import buffering
from engine.util.nonblocking import readable
from engine.util.tasks import Tasks

_READ_BYTES = 64 * 1024
_HELD_BYTES = 768 * 1024  # In TLS's buffers and the pair's.
_LINGER_S = 10
_pumps = Tasks()


async def secure(sock: socket.socket, server_name: str, ca: str = "") -> socket.socket:
    """Start TLS on `sock`, and return a socket for the plain bytes, which then owns `sock`.

    `ca` replaces the host's trust. If this raises, the caller still has to close `sock`.
    """
    session = _Session(sock, _context(ca), server_name)
    await session.shake_hands()
    with contextlib.ExitStack() as stack:
        first, inner = map(stack.enter_context, socket.socketpair())
        outer = stack.enter_context(sockets.PairedSocket(fileno=first.detach()))
        hangup = stack.enter_context(select.epoll())
        hangup.register(inner, select.EPOLLHUP)
        for each in (inner, outer):
            each.setblocking(False)
        stack.pop_all()
    _pumps.spawn(_Pump(session, inner, outer, hangup).run())
    return outer


@functools.lru_cache(maxsize=256)
def _context(ca: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.hostname_checks_common_name = False
    if ca:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # It need not be a root.
    # The context for sites cannot serve as it is, since it announces HTTP.
    if trusted := ca or b"".join(leaves.for_upstream().get_ca_certs(binary_form=True)):
        context.load_verify_locations(cadata=trusted)
    return context


class _Session:
    """TLS that can end one direction alone, which asyncio's transports cannot."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext, server_name: str) -> None:
        self.sock, self._loop = sock, asyncio.get_running_loop()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._received: list[bytes] = []
        self._peer_ended = False

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
        self._decrypt()
        await self._flush()

    async def read(self) -> bytes:
        """Return b"" once the proxy has said that its data ends. Any other end raises."""
        while not (self._received or self._peer_ended):
            await self._fill()
            self._decrypt()
        data, self._received = b"".join(self._received), []
        return data

    async def write(self, data: bytes) -> None:
        """With no data, end this direction."""
        if not data:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.unwrap()
        while data:
            data = data[self._tls.write(data) :]
        await self._flush()

    def _decrypt(self) -> None:
        # No whole record may be left waiting, or `unwrap` would take it for an error.
        try:
            while data := self._tls.read(_READ_BYTES):
                self._received.append(data)
        except ssl.SSLWantReadError:
            return
        except ssl.SSLZeroReturnError:
            pass
        self._peer_ended = True

    async def _fill(self) -> None:
        if not (data := await self._loop.sock_recv(self.sock, _READ_BYTES)):
            raise ConnectionResetError("the connection ended in the middle of TLS")
        self._incoming.write(data)

    async def _flush(self) -> None:
        if data := self._outgoing.read():
            await self._loop.sock_sendall(self.sock, data)


class _Pump:
    """Copies between a session and `inner`, for as long as the user of `outer` keeps that open."""

    def __init__(
        self,
        session: _Session,
        inner: socket.socket,
        outer: sockets.PairedSocket,
        hangup: select.epoll,
    ) -> None:
        self._session, self._inner, self._hangup = session, inner, hangup
        self._outer, self._gentle = weakref.ref(outer), outer.gentle
        self._user, self._loop = asyncio.current_task(), asyncio.get_running_loop()
        self._hung_up = asyncio.Event()

    async def run(self) -> None:
        label = f"hop {id(self)}"  # One flow may have many.
        with self._inner, self._hangup, contextlib.ExitStack() as stack:
            buffering.note(label, _HELD_BYTES)
            stack.callback(buffering.forget, label)
            with self._session.sock:
                whole = await self._copy()
                if whole:
                    sockets.end_gently(self._session.sock)
            if not whole:
                await self._reset_user()

    async def _copy(self) -> bool:
        whole = True
        try:
            async with asyncio.TaskGroup() as group:
                others = [group.create_task(each()) for each in (self._downward, self._watch)]
                await self._upward()
                await self._hung_up.wait()
                for task in others:
                    task.cancel()
        except* OSError:
            whole = False
        return whole

    async def _upward(self) -> None:
        while True:
            data = await self._loop.sock_recv(self._inner, _READ_BYTES)
            self._stop_if_cut()
            await self._session.write(data)
            if not data:
                return

    async def _downward(self) -> None:
        while data := await self._session.read():
            try:
                await self._loop.sock_sendall(self._inner, data)
            except ConnectionError:
                return  # Its user has closed it, and `_watch` sees how.
        self._inner.shutdown(socket.SHUT_WR)

    async def _watch(self) -> None:
        await readable(self._hangup)  # Its user has closed it, or both directions have ended.
        self._stop_if_cut()
        self._hung_up.set()
        await asyncio.sleep(_LINGER_S)  # For what the user wrote last.
        raise TimeoutError

    def _stop_if_cut(self) -> None:
        outer = self._outer()
        is_open = outer is not None and outer.fileno() >= 0
        if not (is_open or self._gentle.is_set()) and self._hangup.poll(0):
            raise ConnectionAbortedError

    async def _reset_user(self) -> None:
        """Prepare for closing `inner`, which resets its peer only if it has unread data."""
        if self._hangup.poll(0):
            return
        try:
            if outer := self._outer():
                outer.send(b"\0")
        except BlockingIOError:
            pass
        except OSError:  # Its user has ended that direction, so only a cancellation can tell it.
            if self._user:
                self._user.cancel()
            await readable(self._hangup)
