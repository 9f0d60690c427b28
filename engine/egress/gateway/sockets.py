"""TCP sockets that end with a reset unless told otherwise, so a cut stream never looks whole."""

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Callable

from engine.egress.gateway.sniffing import MAX_HEAD_BYTES, Presented
from engine.host.network import IP_PKTINFO
from engine.util import buffering
from engine.util.nonblocking import readable, writable

READ_BYTES = 128 * 1024
PKTINFO = struct.Struct("i4s4s")
_SNIFF_TIMEOUT_S = 10
_CLOSE_TIMEOUT_S = 60
_PIPE_BYTES = 512 * 1024
_pipes = asyncio.Semaphore(32)  # Flows that get no pipe copy through user space.


def prepare(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class PairedSocket(socket.socket):
    """One end of a socket pair. A pair has no resets, so its other end is told how it is to end."""

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self.gentle = asyncio.Event()


def end_gently(sock: socket.socket) -> None:
    """Make closing `sock` deliver any unsent data, instead of resetting the connection."""
    if isinstance(sock, PairedSocket):
        sock.gentle.set()
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))


def send_as(sock: socket.socket, source: str, packet: bytes, peer: tuple[str, int]) -> None:
    """Send a packet to a guest in the name of `source`, or drop it if it cannot go at once."""
    as_source = socket.IPPROTO_IP, IP_PKTINFO, PKTINFO.pack(0, socket.inet_aton(source), b"")
    with contextlib.suppress(OSError):
        sock.sendmsg([packet], [as_source], socket.MSG_DONTWAIT, peer)


async def read_exactly(sock: socket.socket, count: int) -> bytes:
    loop, data = asyncio.get_running_loop(), b""
    while len(data) < count:
        if not (more := await loop.sock_recv(sock, count - len(data))):
            raise EOFError
        data += more
    return data


async def peek(sock: socket.socket, sniff: Callable[[bytes], Presented | None]) -> Presented:
    """Find the name in a connection's first bytes, and leave them unread."""
    seen = b""
    try:
        async with asyncio.timeout(_SNIFF_TIMEOUT_S):
            while (presented := sniff(seen)) is None:
                if seen:
                    await asyncio.sleep(0.005)  # Bounds the work that a trickle can cause.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(seen) + 1)
                await readable(sock)
                earlier, seen = seen, sock.recv(MAX_HEAD_BYTES, socket.MSG_PEEK)
                buffering.note("peeked", 2 * len(seen))
                if seen == earlier:  # The peer has closed its side.
                    return Presented()
            return presented
    except TimeoutError:
        return Presented()
    finally:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)


async def copy(source: socket.socket, sink: socket.socket) -> None:
    """Copy from `source` to `sink`. At the end of the data, close only that direction of `sink`."""
    loop, direction = asyncio.get_running_loop(), f"to {sink.fileno()}"
    while data := await loop.sock_recv(source, READ_BYTES):
        buffering.note(direction, len(data))
        await loop.sock_sendall(sink, data)
        if len(data) == READ_BYTES and not _pipes.locked():
            async with _pipes:
                await _splice_backlog(source, sink)
    sink.shutdown(socket.SHUT_WR)


async def _splice_backlog(source: socket.socket, sink: socket.socket) -> None:
    """Move data within the kernel, for as long as more is waiting. No pipe is used twice."""
    try:
        outlet, inlet = os.pipe2(os.O_NONBLOCK)
    except OSError:  # Out of descriptors; copying needs none.
        return
    try:
        with contextlib.suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with contextlib.suppress(BlockingIOError):
            while held := os.splice(source.fileno(), inlet, _PIPE_BYTES):
                while held:
                    await writable(sink)  # Also gives other flows their turn.
                    with contextlib.suppress(BlockingIOError):
                        held -= os.splice(outlet, sink.fileno(), held)
    finally:
        os.close(outlet)
        os.close(inlet)


class MeteredReader(asyncio.StreamReader):
    """A reader that charges arriving data to its flow, since unread data fills buffers too."""

    def __init__(self, direction: str) -> None:
        super().__init__()
        self._direction, self._received = direction, 0

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        self._received += len(data)
        buffering.note(self._direction, min(4 * self._received, buffering.BACKLOG_BYTES))
        super().feed_data(data)


class Stream:
    def __init__(
        self, sock: socket.socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._socket, self._reader, self._writer = sock, reader, writer
        buffering.keep_small(writer.transport)

    @property
    def closed(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    @property
    def lost(self) -> bool:
        return self._writer.is_closing()

    async def read(self) -> bytes:
        return await self._reader.read(READ_BYTES)

    async def write(self, data: bytes | None) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data or b"")
        await self._writer.drain()

    async def close(self) -> None:
        end_gently(self._socket)
        self._writer.close()
        async with asyncio.timeout(_CLOSE_TIMEOUT_S):
            await self._writer.wait_closed()

    def abort(self) -> None:
        self._writer.transport.abort()
