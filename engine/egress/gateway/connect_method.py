"""Asks the operator's HTTP proxy for a tunnel."""

import asyncio
import base64
import socket

import h11

from engine.egress.gateway.requests import Refused
from engine.util.nonblocking import readable

_MAX_REPLY_BYTES = 32 * 1024


async def ask(sock: socket.socket, host: str, port: int, credentials: bytes) -> None:
    """Return once `sock` carries the destination's bytes, of which none has been read."""
    http, target = h11.Connection(h11.CLIENT, _MAX_REPLY_BYTES), f"{host}:{port}".encode()
    headers = [(b"Host", target)]
    if credentials:
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(credentials)))
    request = http.send(h11.Request(method="CONNECT", target=target, headers=headers))
    await asyncio.get_running_loop().sock_sendall(sock, request)
    http.send(h11.EndOfMessage())
    try:
        status = await _read_status(sock, http)
    except h11.ProtocolError:
        raise Refused(502, "bad_proxy_reply", "the upstream proxy's reply is not HTTP") from None
    # Only the number is passed on: the proxy's own words could quote the credentials.
    answered = f"the upstream proxy answered {status}"
    if status in (401, 407):
        raise Refused(502, "proxy_auth_failed", f"{answered}: it wants other credentials")
    if status >= 500:
        raise Refused(502, "unreachable", f"{answered} for {host}:{port}")
    if status >= 300:
        raise Refused(502, "proxy_refused", f"{answered} for {host}:{port}")


async def _read_status(sock: socket.socket, http: h11.Connection) -> int:
    room = _MAX_REPLY_BYTES
    while room:
        await readable(sock)
        try:
            peeked = sock.recv(room, socket.MSG_PEEK)
        except BlockingIOError:
            continue
        if not peeked:
            raise EOFError
        http.receive_data(peeked)
        while isinstance(event := http.next_event(), h11.InformationalResponse):
            pass
        if isinstance(event, h11.Response):
            sock.recv(len(peeked) - len(http.trailing_data[0]))
            return event.status_code
        room -= len(sock.recv(len(peeked)))
    raise h11.RemoteProtocolError("the reply is too long")
