"""One end of a connection between machines, which carries frames as a `Link` does."""

import asyncio
import collections
import contextlib
import socket
from collections.abc import Callable

from engine.remote.frames import Frame, FrameReader, ProtocolError
from engine.util.tasks import watched

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_READ_BYTES = 64 * 1024
_SILENCE_S = 8


def end_when_silent(writer: asyncio.StreamWriter) -> None:
    """Break a link within seconds once the other machine's kernel acknowledges nothing."""
    sock = writer.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        sock.setsockopt(socket.IPPROTO_TCP, option, _SILENCE_S // 4)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)


class StreamLink:
    """No socket can cross it, so one that is sent closes the link."""

    def __init__(
        self, streams: Streams, reader: FrameReader, on_frame: Callable[[Frame], None]
    ) -> None:
        self._writer = streams[1]
        self.received: collections.deque[socket.socket | None] = collections.deque()
        self.closed: asyncio.Future[ProtocolError | None] = asyncio.Future()
        self._reading = watched(self._read(streams[0], reader, on_frame))

    def send(self, data: bytes, passed: socket.socket | None = None) -> None:
        if passed:
            passed.close()
            self.close(ProtocolError("a socket cannot be sent to another machine"))
        elif not self._writer.is_closing():
            self._writer.write(data)

    async def drained(self) -> None:
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):
                await self._writer.drain()

    def close(self, error: ProtocolError | None = None) -> None:
        if not self.closed.done():
            self.closed.set_result(error)
            self._reading.cancel()
            self._writer.close()

    async def _read(
        self, stream: asyncio.StreamReader, reader: FrameReader, on_frame: Callable[[Frame], None]
    ) -> None:
        try:
            with contextlib.suppress(OSError):
                while data := await stream.read(_READ_BYTES):
                    for frame in reader.feed(data):
                        on_frame(frame)
        except ProtocolError as error:
            self.close(error)
        finally:
            self.close()
