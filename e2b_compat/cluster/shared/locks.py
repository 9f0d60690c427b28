"""Locks that fronts share, for changes that call nodes and so cannot stay in a transaction."""

import asyncio
import collections
import contextlib
import uuid
from collections.abc import AsyncIterator

from engine import EngineError
from engine.cluster import Postgres

_LEASE_S = 10
_RETRY_S = 0.05


class Locks:
    """A lock is lost if `renew` does not get through, so a write must check `holder`."""

    def __init__(self, database: Postgres) -> None:
        self._database, self.holder = database, uuid.uuid4()
        self._turns = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._held: set[str] = set()

    @contextlib.asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        take = """INSERT INTO api_locks VALUES ($1, $2, now())
            ON CONFLICT (name) DO UPDATE SET holder = $2, renewed_at = now()
            WHERE api_locks.holder = $2 OR api_locks.renewed_at < now() - $3 * interval '1s'
            RETURNING true"""
        async with self._turns[name]:
            while not await self._database.value(take, name, self.holder, _LEASE_S):
                await asyncio.sleep(_RETRY_S)
            self._held.add(name)
            try:
                yield
            finally:
                self._held.remove(name)
                with contextlib.suppress(EngineError):  # It runs out by itself.
                    sql = "DELETE FROM api_locks WHERE name = $1 AND holder = $2"
                    await self._database.value(sql, name, self.holder)

    async def renew(self) -> None:
        if self._held:
            sql = "UPDATE api_locks SET renewed_at = now() WHERE name = ANY($1) AND holder = $2"
            await self._database.value(sql, list(self._held), self.holder)
