"""Joins a connection's small writes. Each costs a TLS record, a system call and a wake-up."""

import asyncio

from engine import buffers

_MAX_HELD_BYTES = 16 * 1024


class BatchedWrites:
    """Wraps a transport to join small writes. Nothing is held past the event loop's turn."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport, self._held = transport, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > _MAX_HELD_BYTES:
            self.flush()
            self._transport.write(data)
            buffers.note("sent", 3 * len(data))  # The data is copied on its way through TLS.
        elif data:
            if not self._held:
                asyncio.get_running_loop().call_soon(self.flush)
            self._held += data

    def flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()
