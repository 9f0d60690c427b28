"""One end of a Unix stream socket that carries frames, and sockets along with them.

The event loop's own transports cannot pass descriptors, so this reads and writes by itself.
"""

import asyncio
import collections
import socket
import struct
from collections.abc import Callable

from engine.remote.frames import Frame, FrameReader, ProtocolError

_READ_BYTES = 256 * 1024
_DESCRIPTOR = struct.Struct("i")


class Link:
    """The `trusting` end accepts descriptors, and always reads.

    The other end lets the kernel discard any descriptor that is sent to it, and reads nothing more
    while its peer is behind with reading.
    """

    def __init__(
        self,
        sock: socket.socket,
        reader: FrameReader,
        on_frame: Callable[[Frame], None],
        *,
        trusting: bool,
    ) -> None:
        self._sock, self._reader, self._on_frame, self._trusting = sock, reader, on_frame, trusting
        self._loop, self._space = asyncio.get_running_loop(), memoryview(bytearray(_READ_BYTES))
        self._unsent: collections.deque[tuple[memoryview, socket.socket | None]]
        self._unsent = collections.deque()
        self._drained = asyncio.Event()
        self._drained.set()
        # In the order of their frames. None stands for one that this process had no room for.
        self.received: collections.deque[socket.socket | None] = collections.deque()
        self.closed: asyncio.Future[ProtocolError | None] = self._loop.create_future()
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, data: bytes, passed: socket.socket | None = None) -> None:
        """Send an encoded frame. The link closes `passed` once it has been sent."""
        self._unsent.append((memoryview(data), passed))
        if self.closed.done():
            self._drop_unsent()
        elif len(self._unsent) == 1:
            self._write()

    async def drained(self) -> None:
        """Wait until the kernel has taken everything that was sent, or the link is closed."""
        while self._unsent:
            await self._drained.wait()

    def close(self, error: ProtocolError | None = None) -> None:
        if not self.closed.done():
            self.closed.set_result(error)
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self._drop_unsent()

    def _read(self) -> None:
        # The kernel ends a read after the bytes that came with a descriptor, so one is the most.
        room = socket.CMSG_SPACE(_DESCRIPTOR.size) if self._trusting else 0
        try:
            size, control, flags, _ = self._sock.recvmsg_into([self._space], room)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            self.close()
            return
        if control:
            self.received.append(socket.socket(fileno=_DESCRIPTOR.unpack(control[0][2])[0]))
        elif self._trusting and flags & socket.MSG_CTRUNC:
            self.received.append(None)
        try:
            for frame in self._reader.feed(self._space[:size]):
                self._on_frame(frame)
        except ProtocolError as error:
            self.close(error)

    def _write(self) -> None:
        try:
            while self._unsent:
                data, passed = self._unsent[0]
                if passed:
                    sent = socket.send_fds(self._sock, [data], [passed.fileno()])
                    passed.close()
                else:
                    sent = self._sock.send(data)
                self._unsent.popleft()
                if sent < len(data):
                    self._unsent.appendleft((data[sent:], None))
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        self._set_congested(bool(self._unsent))

    def _set_congested(self, congested: bool) -> None:
        if congested != self._drained.is_set():
            return
        fd = self._sock.fileno()
        if congested:
            self._drained.clear()
            self._loop.add_writer(fd, self._write)
            if not self._trusting:
                self._loop.remove_reader(fd)
        else:
            self._drained.set()
            self._loop.remove_writer(fd)
            self._loop.add_reader(fd, self._read)

    def _drop_unsent(self) -> None:
        while self._unsent:
            if passed := self._unsent.pop()[1]:
                passed.close()
        self._drained.set()
