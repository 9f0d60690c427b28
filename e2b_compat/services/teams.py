"""Teams, and their limits."""

import asyncio
import collections
import re
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from e2b_compat.services.sql import Sql
from engine import AlreadyExists, InvalidRequest, Limits, NotFound, Tasks

_ID_NAMESPACE = uuid.UUID("5f0c1b6e-7a52-4d0e-9c3b-0e2b0c03a7e4")
# The columns that hold the fields of `Limits`, in their order.
LIMIT_COLUMNS = "max_sandboxes, max_disk_mib, max_memory_mib, max_vcpus, max_timeout_s, suspended"
_VALUES = ", ".join("?" * len(Limits._fields))


def team_id(name: str) -> str:
    """Return the UUID by which E2B's API knows a team."""
    return str(uuid.uuid5(_ID_NAMESPACE, name))


class Teams:
    """`limits` has an entry for every team. `apply` is called with each, to tell the engine."""

    def __init__(
        self,
        database: Sql,
        limits: dict[str, Limits],
        tasks: Tasks | None = None,
        apply: Callable[[str, Limits], Awaitable[None]] | None = None,
    ) -> None:
        self._database, self.limits, self._tasks = database, limits, tasks or Tasks()
        self._apply = apply
        self.changing = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)  # By team.

    async def load(self) -> None:
        rows = await self._database.read(f"SELECT name, {LIMIT_COLUMNS} FROM teams")
        for name in self.limits.keys() - {row[0] for row in rows}:
            del self.limits[name]
        for name, *row in rows:
            await self._remember(name, Limits(*row)._replace(suspended=bool(row[-1])))

    def locked(self, name: str) -> AbstractAsyncContextManager[None]:
        """Keep every other change of this team waiting. It may be gone once the wait is over."""
        return self.changing[name]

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
        if name in self.limits or not await self._add(name, limits):
            raise AlreadyExists(f"the team {name!r} exists")

    async def _add(self, name: str, limits: Limits) -> bool:
        """Return False if another process has just added the team."""
        sql = f"""INSERT OR REPLACE INTO teams (name, {LIMIT_COLUMNS}, created_at)
            VALUES (?, {_VALUES}, ?)"""
        await self._save(name, limits, sql, (name, *limits, time.time()))
        return True

    async def set_limits(self, name: str, limits: Limits) -> None:
        sql = f"UPDATE teams SET ({LIMIT_COLUMNS}) = ({_VALUES}) WHERE name = ?"
        await self._save(name, limits, sql, (*limits, self.require(name)))

    async def delete(self, name: str) -> None:
        """Forget a team, once its keys and all that it has in the engine are gone."""
        await self._database.write(
            ("DELETE FROM idempotent_creates WHERE owner = ?", (name,)),
            ("DELETE FROM teams WHERE name = ?", (name,)),
        )
        self.limits.pop(name, None)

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
