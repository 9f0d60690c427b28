"""Cuts an HTTP/2 connection's bytes into frames, and bounds their sizes, with no I/O.

h2 alone would buffer 16 MiB of a frame before it looked at the length, and would decode 1 MiB of
compressed headers in one go.
"""

from collections.abc import Iterator
from typing import NamedTuple

from engine.egress.gateway.sniffing import MAX_HEAD_BYTES

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_FRAME_BYTES = 64 * 1024
DATA, HEADERS, SETTINGS, PUSH_PROMISE, GOAWAY, CONTINUATION = 0, 1, 4, 5, 7, 9
_HEADER_BYTES, _END_HEADERS = 9, 4
_MAX_CONTROL_BYTES = 1024


class BrokenFraming(Exception):
    pass


class Frame(NamedTuple):
    kind: int
    whole: bytes

    @property
    def payload(self) -> bytes:
        return self.whole[_HEADER_BYTES:]


class FrameSplitter:
    def __init__(self, *, expects_preface: bool) -> None:
        self._pending = bytearray()
        self._preface = PREFACE if expects_preface else b""
        self._block_bytes: int | None = None  # Of a block of headers that has not ended.

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield each frame that is now whole. The preface is checked, and not passed on."""
        if self._preface:
            start, data = data[: len(self._preface)], data[len(self._preface) :]
            if not self._preface.startswith(start):
                raise BrokenFraming("the connection does not begin as HTTP/2 does")
            self._preface = self._preface[len(start) :]
        self._pending += data
        while len(self._pending) >= _HEADER_BYTES:
            size = _HEADER_BYTES + int.from_bytes(self._pending[:3])
            kind, flags = self._pending[3:5]
            block_bytes = self._check(kind, size)
            if len(self._pending) < size:
                return
            self._block_bytes = None if flags & _END_HEADERS else block_bytes
            whole = bytes(memoryview(self._pending)[:size])
            del self._pending[:size]
            yield Frame(kind, whole)

    def _check(self, kind: int, size: int) -> int | None:
        """Return the size of the block of headers with this frame, if it belongs to one."""
        if (kind == CONTINUATION) != (self._block_bytes is not None):
            raise BrokenFraming("a block of headers is interrupted, or has no start")
        if kind in (HEADERS, PUSH_PROMISE, CONTINUATION):
            if (block_bytes := (self._block_bytes or 0) + size) > MAX_HEAD_BYTES:
                raise BrokenFraming(f"the headers take over {MAX_HEAD_BYTES // 1024} KiB")
            return block_bytes
        if size - _HEADER_BYTES > (_MAX_CONTROL_BYTES if kind == SETTINGS else MAX_FRAME_BYTES):
            raise BrokenFraming("a frame is too long")
        return None


def begins_http2(data: bytes) -> bool:
    """Return whether these first bytes from a server are the settings that HTTP/2 starts with."""
    return data[3:_HEADER_BYTES] == bytes([SETTINGS, 0, 0, 0, 0, 0])
