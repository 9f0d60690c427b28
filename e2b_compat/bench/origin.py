"""The server that guests download from in benchmarks, behind the gateway or on a guest's tap."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import dns.message
import dns.rrset

from e2b_compat.server import tls

ADDRESS = "198.18.0.1"  # From the range that is set aside for benchmarks.
NAME = "files.bench.test"
MIB = 256
BLOCK = bytes(range(256)) * 4096


class Origin:
    def __init__(self, home: Path) -> None:
        self._context, ca = tls.issue_private(home / "origin", NAME.partition(".")[2])
        self.ca_file = home / "origin/trusted.pem"
        self.ca_file.write_text(ca)

    @contextlib.contextmanager
    def on_the_internet(self) -> Iterator[None]:
        with (
            socket.create_server((ADDRESS, 80)) as plain,
            socket.create_server((ADDRESS, 443)) as secure,
            socket.socket(type=socket.SOCK_DGRAM) as resolver,
        ):
            resolver.bind((ADDRESS, 53))
            _repeat(lambda: _resolve(resolver))
            with self.serving(plain), self.serving(secure):
                yield

    @contextlib.contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        _repeat(lambda: self._answer(listener.accept()[0]))
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)

    def _answer(self, peer: socket.socket) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            if peer.getsockname()[1] == 443:
                peer = self._context.wrap_socket(peer, server_side=True)
            with peer:
                peer.recv(4096)
                peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (MIB * len(BLOCK)))
                for _ in range(MIB):
                    peer.sendall(BLOCK)
                peer.recv(1)


def _resolve(resolver: socket.socket) -> None:
    packet, peer = resolver.recvfrom(2048)
    reply = dns.message.make_response(dns.message.from_wire(packet))
    reply.answer.append(dns.rrset.from_text(f"{NAME}.", 60, "IN", "A", ADDRESS))
    resolver.sendto(reply.to_wire(), peer)


def _repeat(step: Callable[[], None]) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):
            while True:
                step()

    threading.Thread(target=run, daemon=True).start()
