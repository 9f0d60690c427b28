"""Work that the engine finishes even if whoever asked for it has gone."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from engine.errors import EngineError, ShuttingDown

_RESTART_S = 1
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self.closing = False

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def begin(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Like `spawn`, for work that a caller asks for."""
        if self.closing:
            work.close()
            raise ShuttingDown("the server is stopping")
        return self.spawn(work)

    async def complete(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Wait for `work`. Cancelling the wait does not interrupt it."""
        return await outcome(self.begin(work))

    async def drain(self) -> None:
        self.closing = True
        while self._running:
            await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, EngineError):
            _log.error("An operation failed unexpectedly", exc_info=error)


async def outcome(task: asyncio.Task[_T]) -> _T:
    await asyncio.wait([task])  # Unlike awaiting it, this passes on no cancellation.
    return task.result()


async def keep_running(loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a background loop until it returns or is cancelled. If it fails, it starts again."""
    while True:
        try:
            return await loop()
        except Exception:
            _log.exception("%s failed, and is started again", loop.__qualname__)
        await asyncio.sleep(_RESTART_S)
