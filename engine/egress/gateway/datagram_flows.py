"""A guest's UDP with one port of one address, or its pings of one address."""

import socket
import time
from typing import NamedTuple

from engine.egress.gateway import packets
from engine.egress.gateway.inbox import MAX_PACKET_BYTES, Inbox
from engine.egress.gateway.limits import Bucket
from engine.egress.gateway.pings import Pinger
from engine.egress.gateway.sockets import send_as
from envd.wire import GUEST_ADDRESS

_GUEST = GUEST_ADDRESS, 0
_MAX_UNANSWERED = 1000


class Ends(NamedTuple):
    """For a ping, `port` is 0 and `guest_port` is the guest's identifier."""

    guest_port: int
    address: str
    port: int


class WayBack(NamedTuple):
    """Raw sockets in the guest's namespace, which answer in the name of any address."""

    udp: socket.socket
    icmp: socket.socket

    def send_udp(self, ends: Ends, data: bytes) -> None:
        send_as(self.udp, ends.address, packets.udp(ends.port, ends.guest_port, data), _GUEST)

    def send_echo(self, ends: Ends, rest: bytes) -> None:
        send_as(
            self.icmp, ends.address, packets.echo(packets.ECHO_REPLY, ends.guest_port, rest), _GUEST
        )

    def send_error(self, ends: Ends, why: int, sequence: bytes = b"") -> None:
        """Make the guest's socket fail at once, so that a client of QUIC falls back to TCP."""
        if ends.port:
            protocol, sent = socket.IPPROTO_UDP, packets.udp(ends.guest_port, ends.port, b"")
        else:
            protocol = socket.IPPROTO_ICMP
            sent = packets.echo(packets.ECHO_REQUEST, ends.guest_port, sequence)
        error = packets.unreachable(why, protocol, GUEST_ADDRESS, ends.address, sent)
        send_as(self.icmp, ends.address, error, _GUEST)


class UdpFlow:
    """Its socket is connected, so only the address and port that were allowed can answer."""

    def __init__(self, ends: Ends, way_back: WayBack, replies: Bucket) -> None:
        self._ends, self._way_back = ends, way_back
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        try:
            self._socket.connect((ends.address, ends.port))
        except OSError:
            self._socket.close()
            raise
        self.close = Inbox(self._socket, self._receive, replies).close
        self.used_at = time.monotonic()

    def send(self, data: bytes) -> None:
        self.used_at = time.monotonic()
        try:
            self._socket.send(data)
        except ConnectionRefusedError:
            self._way_back.send_error(self._ends, packets.PORT_CLOSED)
        except OSError:  # UDP may lose any packet.
            pass

    def _receive(self) -> None:
        try:
            self._way_back.send_udp(self._ends, self._socket.recv(MAX_PACKET_BYTES))
            self.used_at = time.monotonic()
        except ConnectionRefusedError:
            self._way_back.send_error(self._ends, packets.PORT_CLOSED)


class PingFlow:
    """It passes on no more replies than there were requests."""

    def __init__(self, ends: Ends, way_back: WayBack, pinger: Pinger) -> None:
        self._ends, self._way_back, self._pinger = ends, way_back, pinger
        self._identifier = pinger.open(ends.address, self._receive)
        self._unanswered = 0
        self.used_at = time.monotonic()

    def send(self, data: bytes) -> None:
        self.used_at = time.monotonic()
        self._unanswered = min(self._unanswered + 1, _MAX_UNANSWERED)
        self._pinger.send(self._ends.address, self._identifier, data)

    def close(self) -> None:
        self._pinger.forget(self._ends.address, self._identifier)

    def _receive(self, rest: bytes) -> None:
        if self._unanswered:
            self._unanswered -= 1
            self._way_back.send_echo(self._ends, rest)
