"""The framing of Connect's streams, with no I/O: a flag byte, a four-byte length, then JSON."""

import struct
from collections.abc import Iterator

import msgspec

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
MESSAGE, END = 0, 2
_HEADER = struct.Struct(">BI")


class RpcError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def envelope(message: object, flag: int = MESSAGE) -> bytes:
    payload = msgspec.json.encode(message)
    return _HEADER.pack(flag, len(payload)) + payload


def envelope_length(start: bytearray) -> int:
    return _HEADER.size + int(_HEADER.unpack_from(start)[1])


class EnvelopeReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def awaited(self) -> int | None:
        """The length of the message that is arriving.

        It is 0 until the header is whole, and None if no message has begun.
        """
        if len(self._buffer) < _HEADER.size:
            return 0 if self._buffer else None
        return envelope_length(self._buffer) - _HEADER.size

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield each message that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            flag, length = _HEADER.unpack_from(self._buffer)
            if flag != MESSAGE:
                raise RpcError(
                    "invalid_argument", f"unsupported envelope flags {flag}; send plain JSON"
                )
            if length > MAX_MESSAGE_BYTES:
                raise RpcError(
                    "invalid_argument", f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes"
                )
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            # Not stored in a variable, so that only the caller holds the message.
            yield self._pop(end)

    def finish(self) -> None:
        if self._buffer:
            raise RpcError("invalid_argument", "the request ends in the middle of a message")

    def _pop(self, end: int) -> bytes:
        message = bytes(memoryview(self._buffer)[_HEADER.size : end])
        del self._buffer[:end]
        return message
