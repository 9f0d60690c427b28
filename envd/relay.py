"""Lets the host reach servers that listen only on the guest's loopback."""

import contextlib
import socket
import threading

from envd import wire
from envd.connection import Connection, Hangup
from envd.errors import Refusal

_CONNECT_TIMEOUT_S = 5


def dial(request: wire.Dial, connection: Connection) -> None:
    with _connect(request.port) as local:
        connection.send(wire.Done())
        replies = threading.Thread(target=_copy, args=(local, connection.socket), daemon=True)
        replies.start()
        _copy(connection.socket, local)
        # The host never half-closes: its end of file means that the client has gone.
        with contextlib.suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)
        connection.interrupt()
        replies.join()
    raise Hangup


def _connect(port: int) -> socket.socket:
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            local = stack.enter_context(socket.socket(family))
            local.settimeout(_CONNECT_TIMEOUT_S)
            local.connect((address, port))
            local.settimeout(None)
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stack.pop_all()
            return local
    raise Refusal("unavailable", f"nothing listens on port {port}")


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
