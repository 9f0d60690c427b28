"""Teams that any front may change. Nodes read the limits from the same table."""

import contextlib
import time
from collections.abc import AsyncIterator

from e2b_compat.cluster.shared.locks import Locks
from e2b_compat.cluster.shared.mirror import Mirror
from e2b_compat.cluster.shared.sql import PortableSql, delete_all
from e2b_compat.services.teams import LIMIT_COLUMNS, Teams
from engine import Limits, Unavailable
from engine.cluster import Postgres

_LIMITS = "$3, $4, $5, $6, $7, $8"
_WHILE_LOCKED = """WHERE name = $1
    AND EXISTS (SELECT FROM api_locks WHERE name = $1 AND holder = $2 FOR SHARE) RETURNING true"""


class SharedTeams(Teams):
    """`set_limits` and `delete` work only inside `locked`."""

    def __init__(self, database: Postgres, mirror: Mirror, locks: Locks) -> None:
        super().__init__(PortableSql(database), {})
        self._postgres, self._mirror, self._locks = database, mirror, locks

    @contextlib.asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[None]:
        async with self._locks.holding(name):
            await self._mirror.refresh()
            yield

    async def _add(self, name: str, limits: Limits) -> bool:
        sql = f"""INSERT INTO teams (name, created_at, {LIMIT_COLUMNS}) VALUES ($1, $2, {_LIMITS})
            ON CONFLICT DO NOTHING RETURNING true"""
        added = await self._postgres.value(sql, name, time.time(), *limits)
        await self._mirror.refresh()
        return bool(added)

    async def set_limits(self, name: str, limits: Limits) -> None:
        await self._change(f"UPDATE teams SET ({LIMIT_COLUMNS}) = ({_LIMITS})", name, *limits)

    async def delete(self, name: str) -> None:
        await delete_all(self._postgres, "api_creates", "owner = $1", name)
        await self._change("DELETE FROM teams", name)

    async def _change(self, sql: str, name: str, *values: object) -> None:
        holder = self._locks.holder
        if not await self._postgres.value(f"{sql} {_WHILE_LOCKED}", name, holder, *values):
            raise Unavailable(f"another front has taken over the team {name!r}; try again")
        await self._mirror.refresh()
