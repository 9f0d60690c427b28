"""HTTP headers that concern one connection only."""

from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]
HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade expect".split()
)


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return `headers` without the hop-by-hop ones. Each side of a proxy does its own framing."""
    named = [(name.lower(), name, value) for name, value in headers]
    listed = b",".join(value for key, _, value in named if key == b"connection").lower().split(b",")
    dropped = HOP_BY_HOP | ({key.strip() for key in listed} - {b"host", b"content-length"})
    if any(key == b"transfer-encoding" for key, _, _ in named):
        dropped |= {b"content-length"}
    return [(name, value) for key, name, value in named if key not in dropped]
