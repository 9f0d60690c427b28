"""Requests and TLS hellos, made byte by byte so that they can break the rules."""

from collections.abc import Sequence

import hpack
from hyperframe.frame import DataFrame, GoAwayFrame, HeadersFrame, SettingsFrame

ECH, PADDING = 0xFE0D, 21
Extension = tuple[int, bytes]
Fields = Sequence[tuple[str, str]]


def get(host: str, path: str = "/", *headers: str, last: bool = True) -> bytes:
    lines = [f"GET {path} HTTP/1.1", f"Host: {host}", *headers]
    return "\r\n".join([*lines, *(["Connection: close"] if last else []), "", ""]).encode()


def stream_fields(authority: str, path: str = "/", method: str = "GET") -> list[tuple[str, str]]:
    return [(":method", method), (":scheme", "https"), (":authority", authority), (":path", path)]


def http2(*streams: Sequence[Fields | bytes]) -> bytes:
    """Return a whole connection. Each stream is a list of blocks of headers and pieces of data."""
    encoder, frames = hpack.Encoder(), [SettingsFrame(0).serialize()]
    for index, parts in enumerate(streams):
        for count, part in enumerate(parts, 1):
            number, flags = 2 * index + 1, ["END_STREAM"] if count == len(parts) else []
            frame = (
                DataFrame(number, part, flags=flags)
                if isinstance(part, bytes)
                else HeadersFrame(number, encoder.encode(part), flags=[*flags, "END_HEADERS"])
            )
            frames.append(frame.serialize())
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(frames) + GoAwayFrame(0).serialize()


def vector(content: bytes, length_bytes: int = 2) -> bytes:
    return len(content).to_bytes(length_bytes) + content


def server_name(*names: bytes) -> Extension:
    return 0, vector(b"".join(b"\0" + vector(name) for name in names))


def hello(*extensions: Extension, record_bytes: int = 16384) -> bytes:
    """Return a hello that an ordinary TLS 1.2 server answers."""
    usual = [(10, vector(b"\0\x17")), (13, vector(b"\4\3"))]
    listed = b"".join(kind.to_bytes(2) + vector(content) for kind, content in (*usual, *extensions))
    message = b"\1" + vector(
        b"\3\3" + bytes(32) + b"\0" + vector(b"\xc0\x2b") + b"\1\0" + vector(listed), 3
    )
    return b"".join(
        b"\x16\3\1" + vector(message[at : at + record_bytes])
        for at in range(0, len(message), record_bytes)
    )
