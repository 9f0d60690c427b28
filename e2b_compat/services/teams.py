"""Teams, and their limits."""

import re
import time
from collections.abc import Awaitable, Callable

from engine import AlreadyExists, Database, InvalidRequest, Limits, NotFound, Tasks


class Teams:
    """`limits` has an entry for every team. `apply` is called with each, to tell the engine."""

    def __init__(
        self,
        database: Database,
        limits: dict[str, Limits],
        tasks: Tasks | None = None,
        apply: Callable[[str, Limits], Awaitable[None]] | None = None,
    ) -> None:
        self._database, self.limits, self._tasks = database, limits, tasks or Tasks()
        self._apply = apply

    async def load(self) -> None:
        rows = await self._database.read("SELECT name, max_sandboxes, max_disk_mib FROM teams")
        for name, *limits in rows:
            await self._remember(name, Limits(*limits))

    def require(self, name: str) -> str:
        if name not in self.limits:
            raise NotFound(f"there is no team {name[:100]!r}")
        return name

    async def create(self, name: str, limits: Limits) -> None:
        if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", name):
            raise InvalidRequest(
                f"invalid team name {name[:100]!r}: use up to 64 lower-case letters, digits, "
                "dashes and underscores"
            )
        if name in self.limits:
            raise AlreadyExists(f"the team {name!r} exists")
        sql = "INSERT OR REPLACE INTO teams VALUES (?, ?, ?, ?)"
        await self._save(name, limits, sql, (name, *limits, time.time()))

    async def set_limits(self, name: str, limits: Limits) -> None:
        sql = "UPDATE teams SET max_sandboxes = ?, max_disk_mib = ? WHERE name = ?"
        await self._save(name, limits, sql, (*limits, self.require(name)))

    async def _save(self, name: str, limits: Limits, sql: str, row: tuple[object, ...]) -> None:
        """Write a team even if the caller is cancelled, so memory and database always agree."""

        async def work() -> None:
            await self._database.write((sql, row))
            await self._remember(name, limits)

        await self._tasks.complete(work())

    async def _remember(self, name: str, limits: Limits) -> None:
        self.limits[name] = limits
        if self._apply:
            await self._apply(name, limits)
