"""The framing of Connect's streams, with no I/O: a flag byte, a 4-byte length, a message."""

import struct
from collections.abc import Iterator

import msgspec

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
MESSAGE, COMPRESSED, END = 0, 1, 2
_HEADER = struct.Struct(">BI")


class RpcError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def too_large() -> RpcError:
    return RpcError("invalid_argument", f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")


def envelope(message: object, flag: int = MESSAGE) -> bytes:
    return wrap(msgspec.json.encode(message), flag)


def wrap(payload: bytes, flag: int = MESSAGE) -> bytes:
    return _HEADER.pack(flag, len(payload)) + payload


def envelope_length(start: bytearray) -> int:
    return _HEADER.size + int(_HEADER.unpack_from(start)[1])


class EnvelopeReader:
    def __init__(self, *, allow_compressed: bool = False, allow_end: bool = False) -> None:
        self._buffer = bytearray()
        allowed = {MESSAGE: True, COMPRESSED: allow_compressed, END: allow_end}
        self._flags = tuple(filter(allowed.get, allowed))
        self.compressed = False  # Whether the message that was yielded last is.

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
            if flag not in self._flags:
                raise RpcError("invalid_argument", f"unsupported envelope flags {flag}")
            if length > MAX_MESSAGE_BYTES:
                raise too_large()
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            self.compressed = flag == COMPRESSED
            # Not stored in a variable, so that only the caller holds the message.
            yield self._pop(end)

    def finish(self) -> None:
        if self._buffer:
            raise RpcError("invalid_argument", "the request ends in the middle of a message")

    def _pop(self, end: int) -> bytes:
        message = bytes(memoryview(self._buffer)[_HEADER.size : end])
        del self._buffer[:end]
        return message
