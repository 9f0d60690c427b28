"""Caps that keep one sandbox from using up the gateway."""

import asyncio
import resource
import time
from typing import ClassVar

PACKETS_PER_S = 10_000
MAX_OPEN_STREAMS = 2000
_MAX_EXTRA_CONNECTIONS = 256
_ASSURED_SOCKETS = 4


class Bucket:
    def __init__(self, per_second: float, burst: float) -> None:
        self._rate, self._burst = per_second, burst
        self._tokens, self._time = burst, time.monotonic()

    def has_any(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._time) * self._rate)
        self._time = now
        return self._tokens >= 1

    def spend(self, tokens: float) -> None:
        self._tokens -= tokens

    def take(self) -> bool:
        if found := self.has_any():
            self.spend(1)
        return found

    async def wait(self) -> None:
        while not self.take():
            await asyncio.sleep(0.1)


class NameBudget:
    """Caps how many different names a sandbox may use under wildcards in each period.

    Each new name can carry data out to a name server.
    """

    def __init__(self, most: int, per_s: float) -> None:
        self._most, self._per_s = most, per_s
        self._names: set[str] = set()
        self._since = time.monotonic()

    def admit(self, name: str) -> bool:
        if time.monotonic() - self._since > self._per_s:
            self._names, self._since = set(), time.monotonic()
        if len(self._names) < self._most:
            self._names.add(name)
        return name in self._names


class CpuShare:
    """Lets the blocks that it guards take a share of one CPU. Never await in such a block."""

    def __init__(self, share: float) -> None:
        self._milliseconds = Bucket(1000 * share, 1000 * share)
        self._began = 0.0

    async def __aenter__(self) -> None:
        while not self._milliseconds.has_any():
            await asyncio.sleep(0.02)
        self._began = time.thread_time()

    async def __aexit__(self, *_: object) -> None:
        self._milliseconds.spend(1000 * (time.thread_time() - self._began))


class Allowance:
    """Caps one sandbox's sockets of a kind. All of them share a quarter of the descriptors."""

    _all: ClassVar[int] = 0

    def __init__(self, most: int) -> None:
        self._most, self._held = most, 0

    def claim(self) -> bool:
        crowded = Allowance._all > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        if self._held >= (_ASSURED_SOCKETS if crowded else self._most):
            return False
        self._held += 1
        Allowance._all += 1
        return True

    def release(self) -> None:
        self._held -= 1
        Allowance._all -= 1


class Shares:
    """What all the HTTP/2 connections of one sandbox may use together."""

    def __init__(self) -> None:
        self.parsing = CpuShare(0.25)
        self.resets = Bucket(100, 500)
        self.extra_connections = Allowance(_MAX_EXTRA_CONNECTIONS)
        self.open_streams = 0
