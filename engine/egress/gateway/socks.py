"""Asks a sandbox's SOCKS5 proxy for a tunnel (RFC 1928 and RFC 1929)."""

import asyncio
import socket

from engine.egress.gateway.requests import Refused
from engine.egress.gateway.sockets import read_exactly
from engine.egress.names import canonical

_VERSION, _CONNECT = 5, 1
_ANONYMOUS, _PASSWORD, _NO_METHOD = 0, 2, 255
_IPV4, _NAME, _IPV6 = 1, 3, 4
_FAILURES = {
    1: ("unreachable", "general failure"),
    2: ("proxy_refused", "not allowed by its rules"),
    3: ("unreachable", "network unreachable"),
    4: ("unreachable", "host unreachable"),
    5: ("unreachable", "connection refused"),
    6: ("unreachable", "timed out"),
    7: ("proxy_refused", "command not supported"),
    8: ("proxy_refused", "address type not supported"),
}


async def ask(sock: socket.socket, host: str, port: int, username: str, password: str) -> None:
    """Return once `sock` carries the destination's bytes, of which none has been read."""
    await _sign_in(sock, username, password)
    if canonical(host):
        destination = bytes([_NAME]) + _counted(host.encode())
    else:
        destination = bytes([_IPV4]) + socket.inet_aton(host)
    request = bytes([_VERSION, _CONNECT, 0]) + destination + port.to_bytes(2)
    version, outcome = await _exchange(sock, request)
    if version != _VERSION:
        raise _not_socks()
    if outcome:
        reason, words = _FAILURES.get(outcome, ("proxy_refused", f"error {outcome}"))
        raise Refused(502, reason, f"the egress proxy answered for {host}:{port}: {words}")
    _, kind = await read_exactly(sock, 2)
    if kind not in (_IPV4, _NAME, _IPV6):
        raise _not_socks()
    length = {_IPV4: 4, _IPV6: 16}.get(kind) or (await read_exactly(sock, 1))[0]
    await read_exactly(sock, length + 2)  # The proxy's own address and port.


async def _sign_in(sock: socket.socket, username: str, password: str) -> None:
    offered = bytes([_ANONYMOUS, _PASSWORD] if username else [_ANONYMOUS])
    version, method = await _exchange(sock, bytes([_VERSION]) + _counted(offered))
    if version != _VERSION or method not in (*offered, _PASSWORD, _NO_METHOD):
        raise _not_socks()
    if method not in offered:
        raise Refused(502, "proxy_auth_failed", "the egress proxy wants other credentials")
    if method == _PASSWORD:
        credentials = b"\1" + _counted(username.encode()) + _counted(password.encode())
        if (await _exchange(sock, credentials))[1]:
            raise Refused(502, "proxy_auth_failed", "the egress proxy refused the credentials")


async def _exchange(sock: socket.socket, message: bytes) -> bytes:
    await asyncio.get_running_loop().sock_sendall(sock, message)
    return await read_exactly(sock, 2)


def _counted(data: bytes) -> bytes:
    return bytes([len(data)]) + data


def _not_socks() -> Refused:
    return Refused(502, "bad_proxy_reply", "the egress proxy's reply is not SOCKS5")
