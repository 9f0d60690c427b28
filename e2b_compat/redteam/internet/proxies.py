"""Simulated proxies, which connect to whatever they are asked for."""

import select
import socket
from collections.abc import Callable

Dial = Callable[[str, int], socket.socket]


def serve_connect(peer: socket.socket, dial: Dial) -> None:
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += _read(peer, 1)
    host, _, port = head.split()[1].decode("latin-1").rpartition(":")
    with dial(host, int(port) if port.isdigit() else 80) as onward:
        peer.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        relay(peer, onward)


def serve_socks(peer: socket.socket, dial: Dial) -> None:
    _read(peer, _read(peer, 2)[1])
    peer.sendall(b"\5\0")
    by_name = _read(peer, 4)[3] == 3
    host = (
        _read(peer, _read(peer, 1)[0]).decode("latin-1")
        if by_name
        else socket.inet_ntoa(_read(peer, 4))
    )
    with dial(host, int.from_bytes(_read(peer, 2))) as onward:
        peer.sendall(b"\5\0\0\1" + bytes(6))
        relay(peer, onward)


def _read(peer: socket.socket, count: int) -> bytes:
    if len(data := peer.recv(count, socket.MSG_WAITALL)) < count:
        raise ConnectionResetError
    return data


def relay(one: socket.socket, other: socket.socket) -> None:
    sinks = {one.fileno(): (one, other), other.fileno(): (other, one)}
    poller = select.poll()
    for fd in sinks:
        poller.register(fd, select.POLLIN)
    while sinks:
        for fd, _ in poller.poll():
            source, sink = sinks[fd]
            if data := source.recv(65536):
                sink.sendall(data)
            else:
                sink.shutdown(socket.SHUT_WR)
                poller.unregister(fd)
                del sinks[fd]
