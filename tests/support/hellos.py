"""TLS client hellos, made by hand."""

ECH, PADDING = 0xFE0D, 21


def vector(content, length_bytes=2):
    return len(content).to_bytes(length_bytes) + content


def server_name(*names):
    return 0, vector(b"".join(b"\0" + vector(name) for name in names))


def hello(*extensions, record_bytes=16384):
    """One that an ordinary TLS 1.2 server answers."""
    usual = [(10, vector(b"\0\x17")), (13, vector(b"\4\3"))]
    listed = b"".join(kind.to_bytes(2) + vector(content) for kind, content in (*usual, *extensions))
    message = b"\1" + vector(
        b"\3\3" + bytes(32) + b"\0" + vector(b"\xc0\x2b") + b"\1\0" + vector(listed), 3
    )
    return b"".join(
        b"\x16\3\1" + vector(message[at : at + record_bytes])
        for at in range(0, len(message), record_bytes)
    )
