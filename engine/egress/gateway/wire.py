"""A connection to a guest or an origin, in TLS or not, that the gateway speaks HTTP on."""

import asyncio
import socket
import ssl
from typing import Any

from engine.egress.gateway.sockets import MeteredReader, Stream
from engine.util import buffering

_HANDSHAKE_TIMEOUT_S = 30
_SESSION_BYTES = 128 * 1024


class Signal:
    """Wakes whoever waits at the time, so that they look again at what they wait for."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


class Wire(Stream):
    """`label` names its buffers in the flow's account. The socket is closed with it."""

    _label: str

    @classmethod
    async def open(
        cls, sock: socket.socket, label: str, tls: ssl.SSLContext | None, peer: str | None = None
    ) -> "Wire":
        """Be the client of `peer` on `sock`, or without one, the server."""
        buffering.note(f"{label} session", _SESSION_BYTES)
        loop, reader = asyncio.get_running_loop(), MeteredReader(label)
        protocol = asyncio.StreamReaderProtocol(reader)
        options: dict[str, Any] = (
            {"ssl": tls, "ssl_handshake_timeout": _HANDSHAKE_TIMEOUT_S} if tls else {}
        )
        if peer:
            options |= {"server_hostname": peer} if tls else {}
            transport, _ = await loop.create_connection(lambda: protocol, sock=sock, **options)
        else:
            transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, **options)
        wire = cls(sock, reader, asyncio.StreamWriter(transport, protocol, reader, loop))
        wire._label = label
        return wire

    @property
    def speaks_http2(self) -> bool:
        tls = self._writer.get_extra_info("ssl_object")
        return tls is not None and tls.selected_alpn_protocol() == "h2"

    @property
    def unsent_bytes(self) -> int:
        return 0 if self.lost else self._writer.transport.get_write_buffer_size()

    def put(self, data: bytes | None) -> None:
        """Write without waiting for room."""
        if self.lost:
            raise ConnectionResetError
        self._writer.write(data or b"")

    async def drain(self) -> None:
        await self._writer.drain()

    def note_held(self, size: int) -> None:
        buffering.note(f"{self._label} streams", size + self.unsent_bytes)
