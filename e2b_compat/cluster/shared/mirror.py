"""Keeps a front's copy of keys, teams and webhooks as new as the database."""

from collections.abc import Awaitable, Callable

from engine import Coalesced, Tasks
from engine.cluster import Postgres


class Mirror:
    """Only `loaders` change the copy, and one at a time, so no old state replaces a newer one."""

    def __init__(self, database: Postgres, tasks: Tasks) -> None:
        self._database, self._checks = database, Coalesced(self._check, tasks)
        self.loaders: list[Callable[[], Awaitable[None]]] = []
        self._version: object = None

    async def refresh(self) -> None:
        """Take up every change that was committed before this call."""
        await self._checks()

    async def _check(self) -> None:
        version = await self._database.value("SELECT version FROM api_version")
        if version != self._version:
            for load in self.loaders:
                await load()
            self._version = version
