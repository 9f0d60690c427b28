"""nftables over netlink, for the two things that are done too often to start `nft` for."""

import os
import socket
import struct
from collections.abc import Iterator

_NETLINK_NETFILTER, _SUBSYSTEM = 12, 10
_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
_ERROR, _DONE, _BATCH_BEGIN, _BATCH_END = 2, 3, 16, 17
_REQUEST, _ACKNOWLEDGE, _DUMP, _CREATE_AND_APPEND = 0x1, 0x4, 0x300, 0xC00
_GET_GENERATION = 16
# The message that makes a table, a chain or a rule, and the attributes that define one. The next
# number lists them. Handles and counts are left out.
_DEFINING = {0: {1, 2}, 3: {1, 3, 4, 5, 7}, 6: {1, 2, 4}}
_ANY_FAMILY = bytes(4)


def generation() -> bytes:
    """Changes whenever any rule of this thread's namespace does."""
    with _socket() as sock:
        sock.send(_message(_SUBSYSTEM << 8 | _GET_GENERATION, 0, _ANY_FAMILY))
        return _only({1}, next(_replies(sock))[4:])


def record() -> list[bytes]:
    """Return the messages that make this thread's rules again. They may use no sets."""
    found = []
    with _socket() as sock:
        for making, attributes in _DEFINING.items():
            sock.send(_message(_SUBSYSTEM << 8 | making + 1, _DUMP, _ANY_FAMILY))
            for reply in _replies(sock):
                body = reply[:1] + bytes(3) + _only(attributes, reply[4:])
                found.append((_SUBSYSTEM << 8 | making, body))
    # Errors are always reported, and in order, so one acknowledgement speaks for all.
    return [
        _message(kind, _CREATE_AND_APPEND | (_ACKNOWLEDGE if number == len(found) else 0), body)
        for number, (kind, body) in enumerate(found, 1)
    ]


def replay(messages: list[bytes]) -> None:
    """All of them take effect in this thread's namespace, or none."""
    batch = struct.pack(">HH", 0, _SUBSYSTEM)
    with _socket() as sock:
        sock.send(
            b"".join([_message(_BATCH_BEGIN, 0, batch), *messages, _message(_BATCH_END, 0, batch)])
        )
        next(_replies(sock))


def _socket() -> socket.socket:
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    sock.settimeout(10)
    return sock


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def _replies(sock: socket.socket) -> Iterator[bytes]:
    while True:
        for kind, message in _records(sock.recv(65536), _HEADER):
            body = message[_HEADER.size :]
            if kind == _DONE:
                return
            if kind == _ERROR and (error := -struct.unpack_from("i", body)[0]):
                raise OSError(error, os.strerror(error))
            yield body


def _only(wanted: set[int], attributes: bytes) -> bytes:
    return b"".join(
        each for kind, each in _records(attributes, _ATTRIBUTE) if kind & 0x3FFF in wanted
    )


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield each one's type, and the whole of it with its padding."""
    while data:
        length, kind = header.unpack_from(data)[:2]
        end = (length + 3) & ~3
        yield kind, data[:end]
        data = data[end:]
