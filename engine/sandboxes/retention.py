"""Deletes paused sandboxes when their retention ends. Running ones have timers instead."""

import asyncio
import time

from engine.errors import EngineError
from engine.records import Cause
from engine.sandboxes.transitions import RETRY_EXPIRY_S, Transitions
from engine.store.repository import Repository
from engine.util.tasks import Tasks

_INTERVAL_S = 1
_BATCH = 8


class Retention:
    def __init__(self, repository: Repository, transitions: Transitions, tasks: Tasks) -> None:
        self._repository, self._transitions, self._tasks = repository, transitions, tasks
        self._clock_offset = time.time() - time.monotonic()

    async def run(self) -> None:
        while not self._tasks.closing:
            # A step of the host's clock may delay a deletion, but never brings one forward.
            now = min(time.time(), time.monotonic() + self._clock_offset)
            overdue = await self._repository.overdue(now, _BATCH)
            deletions = [self._tasks.spawn(self._delete(each, now)) for each in overdue]
            if not deletions:
                await asyncio.sleep(_INTERVAL_S)
                continue
            await asyncio.wait(deletions)
            if any(each.exception() for each in deletions):
                await asyncio.sleep(RETRY_EXPIRY_S)

    async def _delete(self, sandbox_id: str, now: float) -> None:
        if sandbox := await self._transitions.index.load(sandbox_id):
            async with self._transitions.index.exclusive(sandbox):
                deadline = sandbox.record.deadline
                if sandbox.gone or not sandbox.paused or deadline is None or deadline > now:
                    return
                try:
                    await self._transitions.remove(sandbox, Cause("retention"))
                except EngineError as error:
                    sandbox.log(f"The timeout could not take effect: {error}", "error")
                    raise
