"""Owns background tasks, so that none is lost and every failure is logged."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from engine.errors import EngineError, ShuttingDown, Unavailable

_RESTART_S = 1
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Tasks:
    """Holds work that must finish even if its caller has gone, and loops that run until the end."""

    def __init__(self) -> None:
        self._loops: set[asyncio.Task[None]] = set()
        self._running: set[asyncio.Task[Any]] = set()
        self.closing = False

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = watched(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def keep(self, loop: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Run `loop` under `keep_running`, until it returns or `stop_loops` cancels it."""
        task = asyncio.create_task(keep_running(loop))
        self._loops.add(task)
        task.add_done_callback(self._loops.discard)
        return task

    async def stop_loops(self) -> None:
        for task in self._loops:
            task.cancel()
        if self._loops:
            await asyncio.wait(self._loops)

    def begin(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Spawn work that a caller asks for, or refuse it if the server is stopping."""
        if self.closing:
            work.close()
            raise ShuttingDown("the server is stopping")
        return self.spawn(work)

    async def complete(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Wait for `work`. Cancelling the wait does not interrupt it."""
        return await outcome(self.begin(work))

    async def drain(self) -> None:
        """Refuse callers' new work, and wait for all work to finish. The loops go on."""
        self.closing = True
        while self._running:
            await asyncio.wait(self._running)


def watched(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task whose unexpected failure is logged, even if its owner only ever cancels it."""
    task = asyncio.create_task(work)
    task.add_done_callback(_log_failure)
    return task


def _log_failure(task: asyncio.Task[Any]) -> None:
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, EngineError):
        _log.error("An operation failed unexpectedly", exc_info=error)


async def outcome(task: asyncio.Task[_T]) -> _T:
    await asyncio.wait([task])  # Unlike awaiting the task, this does not pass a cancellation on.
    return task.result()


async def keep_running(loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a background loop until it returns or is cancelled. If it fails, it starts again."""
    while True:
        try:
            return await loop()
        except Unavailable:
            pass  # The loop that watches the cluster's database has said so.
        except Exception:
            _log.exception(
                "%s failed, and is started again", getattr(loop, "func", loop).__qualname__
            )
        await asyncio.sleep(_RESTART_S)
