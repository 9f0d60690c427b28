"""Judges one sandbox's UDP and pings, and keeps the flows that are allowed.

Only the data is passed on, in new packets, so nothing else of a guest's packet gets out.
"""

import asyncio
import socket
import time

from engine.egress.gateway import packets
from engine.egress.gateway.datagram_flows import Ends, PingFlow, UdpFlow, WayBack
from engine.egress.gateway.inbox import MAX_PACKET_BYTES, Inbox
from engine.egress.gateway.limits import PACKETS_PER_S, Allowance, Bucket
from engine.egress.gateway.pings import Pinger
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Decision
from engine.egress.policy import Mode

MAX_DATAGRAM_FLOWS = 256
_IDLE_S, _SWEEP_S = 120, 10
_SPARE_AFTER_S = 5  # A flow that has been quiet for this long makes room for a new one.


class Datagrams:
    def __init__(
        self, tenant: Tenant, pinger: Pinger, udp: socket.socket, way_back: WayBack
    ) -> None:
        self._tenant, self._pinger, self._udp, self._way_back = tenant, pinger, udp, way_back
        self._flows: dict[Ends, UdpFlow | PingFlow] = {}
        self._refused: set[tuple[Ends, str]] = set()  # Each is audited once between sweeps.
        self._room = Allowance(MAX_DATAGRAM_FLOWS)
        self._judgements = Bucket(500, 1000)
        self._replies = Bucket(PACKETS_PER_S, PACKETS_PER_S / 10)
        self._sweeper: asyncio.TimerHandle | None = None
        # The namespace's rules limit the rate of these.
        self._inboxes = Inbox(udp, self._receive_udp), Inbox(way_back.icmp, self._receive_ping)

    def cut_revoked(self) -> None:
        for ends in list(self._flows):
            if self._tenant.policy.judge_datagram(ends.address, ends.port).mode is Mode.DENY:
                self._end(ends)
                self._audit(ends, False, "revoked", "the policy changed")
        self._refused.clear()

    def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        for ends in list(self._flows):
            self._end(ends)
        for inbox in self._inboxes:
            inbox.close()
        self._way_back.udp.close()

    def _receive_udp(self) -> None:
        data, control, _, (_, guest_port) = self._udp.recvmsg(MAX_PACKET_BYTES, 64)
        original = control[0][2]  # A sockaddr_in.
        if port := int.from_bytes(original[2:4]):
            self._forward(Ends(guest_port, socket.inet_ntoa(original[4:8]), port), data)

    def _receive_ping(self) -> None:
        packet = self._way_back.icmp.recv(MAX_PACKET_BYTES)
        if ping := packets.parse_echo(packet, packets.ECHO_REQUEST):
            self._forward(Ends(ping.identifier, ping.destination, 0), ping.rest)

    def _forward(self, ends: Ends, data: bytes) -> None:
        if ends not in self._flows and self._judgements.take():
            self._sweep_later()
            if refusal := self._open(ends):
                self._way_back.send_error(ends, packets.PROHIBITED, data[:2])
                if (ends, refusal[0]) not in self._refused:
                    self._refused.add((ends, refusal[0]))
                    self._audit(ends, False, *refusal)
        if flow := self._flows.get(ends):
            flow.send(data)

    def _open(self, ends: Ends) -> tuple[str, str] | None:
        """Open a flow, or return the reason and the detail of its refusal."""
        verdict = self._tenant.policy.judge_datagram(ends.address, ends.port)
        if verdict.mode is Mode.DENY:
            return verdict.reason, verdict.detail
        if not self._make_room():
            return "too_many_connections", f"{len(self._flows)} flows are open"
        try:
            self._flows[ends] = (
                UdpFlow(ends, self._way_back, self._replies)
                if ends.port
                else PingFlow(ends, self._way_back, self._pinger)
            )
        except OSError as error:
            self._room.release()
            return "unreachable", error.strerror or str(error)
        self._audit(ends, True, verdict.reason, verdict.detail)
        return None

    def _make_room(self) -> bool:
        if self._room.claim():
            return True
        quietest = min(self._flows, key=lambda ends: self._flows[ends].used_at)
        if time.monotonic() - self._flows[quietest].used_at < _SPARE_AFTER_S:
            return False
        self._flows.pop(quietest).close()
        return True

    def _end(self, ends: Ends) -> None:
        self._flows.pop(ends).close()
        self._room.release()

    def _sweep_later(self) -> None:
        self._sweeper = self._sweeper or asyncio.get_running_loop().call_later(
            _SWEEP_S, self._sweep
        )

    def _sweep(self) -> None:
        self._sweeper = None
        self._refused.clear()
        for ends, flow in list(self._flows.items()):
            if time.monotonic() - flow.used_at > _IDLE_S:
                self._end(ends)
        if self._flows:
            self._sweep_later()

    def _audit(self, ends: Ends, allowed: bool, reason: str, detail: str) -> None:
        detail = ("udp" if ends.port else "ping") + (f": {detail}" if detail else "")
        place = None, ends.address, ends.port or None
        self._tenant.audit(Decision(time.time(), "connection", allowed, reason, *place, detail))
