"""Keeps a front's copy of keys, teams and webhooks as new as the database."""

import asyncio
from collections.abc import Awaitable, Callable

from engine import Tasks
from engine.cluster import Postgres


class Mirror:
    """Only `loaders` change the copy, and one at a time, so no old state replaces a newer one."""

    def __init__(self, database: Postgres, tasks: Tasks) -> None:
        self._database, self._tasks = database, tasks
        self.loaders: list[Callable[[], Awaitable[None]]] = []
        self._version: object = None
        self._latest: asyncio.Task[None] | None = None
        self._has_begun = False

    async def refresh(self) -> None:
        """Take up every change that was committed before this call.

        A check that has begun may miss such a change, so callers share the one that follows it.
        """
        if self._latest is None or self._has_begun:
            self._latest, self._has_begun = self._tasks.spawn(self._check(self._latest)), False
        await asyncio.shield(self._latest)

    async def _check(self, earlier: asyncio.Task[None] | None) -> None:
        try:
            if earlier and not earlier.done():
                await earlier  # If it fails so does this, or a caller would wait for two timeouts.
        finally:
            self._has_begun = True
        version = await self._database.value("SELECT version FROM api_version")
        if version != self._version:
            for load in self.loaders:
                await load()
            self._version = version
