"""Reads and writes the few IPv4, UDP and ICMP packets that the gateway handles, with no I/O."""

import socket
import struct
from typing import NamedTuple

ECHO_REPLY, ECHO_REQUEST = 0, 8
PORT_CLOSED, PROHIBITED = 3, 13  # Why a destination is unreachable.
_UNREACHABLE = 3
_IPV4 = struct.Struct("!BxH4xBB2x4s4s")
_ECHO, _UDP = struct.Struct("!BBHH"), struct.Struct("!HHHH")


class Echo(NamedTuple):
    source: str
    destination: str
    identifier: int
    rest: bytes  # The sequence number, and the data.


def parse_echo(packet: bytes, kind: int) -> Echo | None:
    """Return the ICMP echo of this kind that an IPv4 packet holds, or None for anything else."""
    if len(packet) < _IPV4.size:
        return None
    first, _, _, protocol, source, destination = _IPV4.unpack_from(packet)
    message = packet[(first & 15) * 4 :]
    if not 0x45 <= first <= 0x4F or protocol != socket.IPPROTO_ICMP or len(message) < 8:
        return None
    found, code, _, identifier = _ECHO.unpack_from(message)
    if (found, code) != (kind, 0):
        return None
    addresses = socket.inet_ntoa(source), socket.inet_ntoa(destination)
    return Echo(*addresses, identifier, message[_ECHO.size :])


def echo(kind: int, identifier: int, rest: bytes) -> bytes:
    return _with_checksum(_ECHO.pack(kind, 0, 0, identifier) + rest)


def udp(source_port: int, destination_port: int, data: bytes) -> bytes:
    """IPv4 lets the checksum be left out, and this packet crosses no wire."""
    return _UDP.pack(source_port, destination_port, _UDP.size + len(data), 0) + data


def unreachable(why: int, protocol: int, source: str, destination: str, message: bytes) -> bytes:
    """Return the ICMP error for a `message` from `source`. It quotes enough to find the socket."""
    addresses = socket.inet_aton(source), socket.inet_aton(destination)
    quoted = _IPV4.pack(0x45, _IPV4.size + len(message), 64, protocol, *addresses) + message[:8]
    return _with_checksum(bytes([_UNREACHABLE, why]) + bytes(6) + quoted)


def _with_checksum(message: bytes) -> bytes:
    # The sum of 16-bit words, with carries added back in, is the remainder by 0xFFFF.
    total = int.from_bytes(message + bytes(len(message) % 2))
    checksum = -total % 0xFFFF if total else 0xFFFF
    return message[:2] + checksum.to_bytes(2) + message[4:]
