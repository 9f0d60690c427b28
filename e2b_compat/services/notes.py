"""Sends lines for sandboxes' logs to the engine in batches, so that no command waits for it."""

import asyncio
import time
from typing import Literal

from engine import EngineApi, Note, Tasks

_DELAY_S = 1
_BATCH = 1000
_MAX_CHARS = 500


class Notes:
    def __init__(self, engine: EngineApi, tasks: Tasks) -> None:
        self._engine, self._tasks = engine, tasks
        self._waiting: list[Note] = []

    def add(self, sandbox_id: str, level: Literal["info", "warn"], message: str) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(_DELAY_S, self._flush_in_background)
        self._waiting.append(Note(sandbox_id, time.time(), level, message[:_MAX_CHARS]))
        if level != "info" or len(self._waiting) == _BATCH:
            self._flush_in_background()

    async def flush(self) -> None:
        """Send the lines that are waiting. Call this before reading a log."""
        batch, self._waiting = self._waiting, []
        if batch:
            await self._engine.add_notes(batch)

    def _flush_in_background(self) -> None:
        if self._waiting and not self._tasks.closing:
            self._tasks.spawn(self.flush())
