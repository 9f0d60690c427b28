"""Redirects plain HTTP on the TLS port to HTTPS.

Some clients assume `http://` for any host that has a port, as the OpenAI Agents SDK does.
"""

import asyncio
import re
import socket

import h11

from engine import readable

MAX_HEAD_BYTES = 64 * 1024
_MAX_DISCARDED_BYTES = 64 * 1024 * 1024
_READ_BYTES = 16 * 1024
_HOST = re.compile(rb"(?:[A-Za-z0-9][A-Za-z0-9.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\])(?::[0-9]{1,5})?")
_ADVICE = b"this port speaks only HTTPS\n"


async def speaks_plain_http(sock: socket.socket) -> bool:
    """Wait for a new connection's first byte, and leave it unread."""
    while True:
        try:
            return sock.recv(1, socket.MSG_PEEK).isalpha()  # TLS begins with the byte 22.
        except BlockingIOError:
            await readable(sock)


async def redirect(sock: socket.socket) -> None:
    """Answer one request. The caller limits the time, and closes the socket."""
    loop, redirector = asyncio.get_running_loop(), Redirector()
    while (reply := redirector.feed(await loop.sock_recv(sock, _READ_BYTES))) is None:
        pass
    await loop.sock_sendall(sock, reply)
    # Closing with a body unread would reset the connection, and the client would lose the reply.
    sock.shutdown(socket.SHUT_WR)
    discarded = 0
    while discarded < _MAX_DISCARDED_BYTES and (data := await loop.sock_recv(sock, _READ_BYTES)):
        discarded += len(data)
        await asyncio.sleep(0)


class Redirector:
    """Turns the bytes of a request into those of its reply, with no I/O."""

    def __init__(self) -> None:
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)

    def feed(self, data: bytes) -> bytes | None:
        """Return the reply once it is known. Empty `data` means that the client has finished."""
        self._http.receive_data(data)
        try:
            event = self._http.next_event()
        except h11.RemoteProtocolError:
            event = h11.ConnectionClosed()
        if event is h11.NEED_DATA:
            return None
        self._http = h11.Connection(h11.SERVER)  # Frees the head while the body is discarded.
        if isinstance(event, h11.Request):
            host = dict(event.headers).get(b"host", b"")
            # h11 allows only visible ASCII in a target, so it cannot end the header.
            if _HOST.fullmatch(host) and event.target.startswith(b"/"):
                # Not 308, which a browser would remember for the port's next server too.
                location = b"location: https://%s%s\r\n" % (host, event.target)
                return _reply(b"307 Temporary Redirect", location, b"")
        return _reply(b"400 Bad Request", b"content-type: text/plain\r\n", _ADVICE)


def _reply(status: bytes, header: bytes, body: bytes) -> bytes:
    framing = b"content-length: %d\r\nconnection: close\r\n" % len(body)
    return b"HTTP/1.1 %s\r\n%s%s\r\n%s" % (status, header, framing, body)
