"""Caps that keep one sandbox from using up the gateway."""

import asyncio
import time


class Bucket:
    def __init__(self, per_second: float, burst: float) -> None:
        self._rate, self._burst = per_second, burst
        self._tokens, self._time = burst, time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._time) * self._rate)
        self._time = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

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
