"""Finds the name that a connection's first bytes present, with no I/O.

Each function is given all the bytes so far, and returns None while it needs more. Anything doubtful
has no name, and is then judged by its address alone.
"""

import re
from typing import NamedTuple

from engine.egress.names import canonical

MAX_HELLO_BYTES = 16 * 1024
MAX_HEAD_BYTES = 64 * 1024
_HANDSHAKE, _CLIENT_HELLO = 22, 1
_SERVER_NAME, _ENCRYPTED_HELLO = 0, 0xFE0D
_REQUEST_START = re.compile(rb"[A-Z-]{1,20}(?: |\Z)")
_HEAD_END = re.compile(rb"\n\r?\n")
_HOST = re.compile(rb"\nhost:[ \t]*([^\r\n]*)", re.IGNORECASE)


class Presented(NamedTuple):
    name: str | None = None
    encrypted_hello: bool = False
    http: bool = False


def sniff_tls(data: bytes) -> Presented | None:
    message, offset = b"", 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        if data[offset : offset + 1] not in (b"", bytes([_HANDSHAKE])):
            return Presented()
        if len(data) < offset + 5:
            return None
        end = offset + 5 + int.from_bytes(data[offset + 3 : offset + 5])
        if end == offset + 5 or end > MAX_HELLO_BYTES:
            return Presented()
        if len(data) < end:
            return None
        message, offset = message + data[offset + 5 : end], end
    try:
        return _read_hello(message)
    except ValueError:
        return Presented()


def sniff_http(data: bytes) -> Presented | None:
    data = data[:MAX_HEAD_BYTES]
    if data and not _REQUEST_START.match(data):
        return Presented()
    end = _HEAD_END.search(data)
    if not end:
        return None if len(data) < MAX_HEAD_BYTES else Presented()
    hosts = _HOST.findall(data[: end.start()])
    return Presented(
        authority_name(hosts[0].strip(b" \t"), 80) if len(hosts) == 1 else None, http=True
    )


def authority_name(authority: bytes, port: int) -> str | None:
    """Return the name in a Host header or URL, or None if it is invalid or has another port."""
    return canonical(authority.decode("latin-1").removesuffix(f":{port}"))


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def __bool__(self) -> bool:
        return self._offset < len(self._data)

    def take(self, count: int) -> bytes:
        self._offset += count
        if self._offset > len(self._data):
            raise ValueError("cut short")
        return self._data[self._offset - count : self._offset]

    def vector(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))

    def last_vector(self, length_bytes: int) -> bytes:
        found = self.vector(length_bytes)
        if self:
            raise ValueError("more follows")
        return found


def _read_hello(message: bytes) -> Presented:
    if message[0] != _CLIENT_HELLO:
        return Presented()
    body = _Cursor(_Cursor(message[1:]).last_vector(3))
    body.take(2 + 32)  # The version and the random bytes.
    for length_bytes in (1, 2, 1):  # The session, cipher suites and compression methods.
        body.vector(length_bytes)
    listed, extensions = _Cursor(body.last_vector(2)), {}
    while listed:
        kind = int.from_bytes(listed.take(2))
        if kind in extensions:
            return Presented()
        extensions[kind] = listed.vector(2)
    entry = _Cursor(_Cursor(extensions.get(_SERVER_NAME, b"")).last_vector(2))
    if entry.take(1) != b"\0":
        return Presented()
    return Presented(
        canonical(entry.last_vector(2).decode("latin-1")), _ENCRYPTED_HELLO in extensions
    )
