"""Work that concurrent callers share."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from engine.errors import ShuttingDown
from engine.util.tasks import watched

_T = TypeVar("_T")


class Flights(Generic[_T]):
    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[_T]] = {}
        self._closed = False

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """Wait for the work under `key`, which starts if need be and outlives a cancelled wait."""

        async def run() -> _T:
            try:
                return await work()
            finally:
                del self._running[key]

        if not self._closed:
            task = self._running.get(key) or self._running.setdefault(key, watched(run()))
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise ShuttingDown("the server is stopping")

    async def close(self) -> None:
        self._closed = True
        for task in self._running.values():
            task.cancel()
        if self._running:
            await asyncio.wait(self._running.values())
