"""Captures the packets that arrive on a device, whether or not any server accepts them."""

import ctypes
import select
import socket
import struct
from typing import NamedTuple

_SO_ATTACH_FILTER, _IPV4 = 26, 0x0800
# Keep IPv4 that is not TCP, and TCP with SYN alone, so that bulk data cannot crowd them out.
_FILTER = [
    (0x30, 0, 0, 9),
    (0x15, 0, 2, 6),
    (0x30, 0, 0, 33),
    (0x15, 0, 1, 2),
    (6, 0, 0, 1500),
    (6, 0, 0, 0),
]


class Packet(NamedTuple):
    protocol: int
    address: str
    port: int  # It means something only in TCP and UDP.
    whole: bytes


def open_capture(device: str) -> socket.socket:
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    sock.bind((device, _IPV4))
    return sock


def readable(sock: socket.socket, within_ms: int) -> bool:
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(within_ms))


def waiting_packets(sock: socket.socket) -> list[Packet]:
    packets = []
    while readable(sock, 0):
        data = sock.recv(1500)
        address, port = socket.inet_ntoa(data[16:20]), int.from_bytes(data[22:24])
        packets.append(Packet(data[9], address, port, data))
    return packets
