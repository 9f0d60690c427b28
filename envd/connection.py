"""One blocking connection from the host."""

import contextlib
import os
import select
import socket

from envd import framing, wire


class Hangup(Exception):
    """The connection is over; nothing more can be sent on it."""


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    def send(self, frame: wire.Message | bytes) -> None:
        try:
            self.socket.sendall(framing.encode(frame))
        except OSError as error:
            raise Hangup from error

    def send_part(self, fd: int, offset: int, length: int) -> None:
        """Send part of a file as one frame, with no copy. If the file has shrunk, hang up."""
        end = offset + length
        try:
            self.socket.sendall(framing.HEADER.pack(framing.DATA, length), socket.MSG_MORE)
            while offset < end:
                try:
                    sent = os.sendfile(self.socket.fileno(), fd, offset, end - offset)
                except OSError:  # Not every filesystem supports sendfile.
                    sent = self.socket.send(os.pread(fd, end - offset, offset))
                if not sent:
                    raise Hangup
                offset += sent
        except OSError as error:
            raise Hangup from error

    def receive(self) -> framing.Frame:
        try:
            kind, length = framing.decode_header(self._read(framing.HEADER.size))
            return framing.decode_payload(kind, self._read(length))
        except (OSError, framing.FrameError) as error:
            raise Hangup from error

    def wait_for(self, fd: int, events: int) -> None:
        """Block until `fd` is ready. Raise Hangup if the host closes the connection first."""
        poller = select.poll()
        poller.register(fd, events)
        poller.register(self.socket, select.POLLRDHUP)
        if self.socket.fileno() in dict(poller.poll()):
            raise Hangup

    def interrupt(self) -> None:
        """Wake the thread that serves this connection, and make it stop."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            part = self.socket.recv(length - len(data), socket.MSG_WAITALL)
            if not part:
                raise Hangup
            data += part
        return data
