"""Lets many callers share one run of a read that must be no older than any of their calls."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from engine.util.tasks import Tasks, outcome, watched


class Coalesced:
    """Runs never overlap. A caller waits for the first run that begins after its call."""

    def __init__(
        self, work: Callable[[], Coroutine[Any, Any, None]], tasks: Tasks | None = None
    ) -> None:
        self._work, self._start = work, tasks.spawn if tasks else watched
        self._current: asyncio.Task[None] | None = None
        self._next: asyncio.Task[None] | None = None

    async def __call__(self) -> None:
        self._next = self._next or self._start(self._run())
        await outcome(self._next)

    async def _run(self) -> None:
        earlier = self._current if self._current and not self._current.done() else None
        if earlier:
            await asyncio.wait([earlier])
        self._current, self._next = self._next, None
        if earlier:
            earlier.result()  # In an outage, nobody should wait for two runs to fail.
        await self._work()
