"""Reads a socket of datagrams in turns, so that a flood on it starves nothing else."""

import asyncio
import socket
from collections.abc import Callable

from engine.egress.gateway.limits import Bucket

MAX_PACKET_BYTES = 65535
_PACKETS_PER_TURN = 16
_REST_S = 0.02


class Inbox:
    """Calls `receive` for each packet, at the pace of `rate`. The kernel drops what piles up."""

    def __init__(
        self, sock: socket.socket, receive: Callable[[], None], rate: Bucket | None = None
    ) -> None:
        self._socket, self._receive, self._rate = sock, receive, rate
        self._loop = asyncio.get_running_loop()
        self._resting: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._take_turn)

    def _take_turn(self) -> None:
        for _ in range(_PACKETS_PER_TURN):
            if self._rate and not self._rate.has_any():
                self._loop.remove_reader(self._socket.fileno())
                self._resting = self._loop.call_later(_REST_S, self._watch)
                return
            try:
                self._receive()
            except OSError:
                return
            if self._rate:
                self._rate.spend(1)
