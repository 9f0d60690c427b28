"""A node's copy of the cluster's templates, secrets and limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from engine.cluster.node.lease import Lease
from engine.cluster.node.repository import NodeRepository
from engine.cluster.unknown_fields import UnknownField, encode_with, unknown_fields
from engine.errors import Conflict, Unavailable
from engine.records import JobRecord, Loss, Secret, Template
from engine.sandboxes.quotas import Limits
from engine.store.repository import Delete
from engine.store.schema import TABLES, decode
from engine.store.sqlite import SqliteRepository
from engine.store.tables import Table, Tables
from engine.util.coalescing import Coalesced
from engine.util.tasks import keep_running, watched

_TRIES = 20
_TURN_S, _TURN_POLL_S = 15, 1
_LOADING_S = 120
_T = TypeVar("_T")
_Named = TypeVar("_Named", Template, Secret)


class SharedTable(Table[_Named]):
    """Its rows change only through `learn`, so they follow the order of the cluster's commits."""

    def __init__(
        self, repository: NodeRepository, kind: type[_Named], refresh: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(repository, TABLES[kind], kind)  # type: ignore[arg-type]
        self._shared, self._refresh = repository, refresh
        self._stored: dict[str, tuple[int, list[UnknownField]]] = {}  # With each row's version.

    async def change(self, work: Callable[[], Awaitable[_T]]) -> _T:
        for _ in range(_TRIES):
            await self._refresh()
            with contextlib.suppress(Conflict):
                return await work()
        raise Unavailable("too many others are changing it at the same time; try again")

    async def put(self, *records: _Named) -> None:
        for record in records:
            version, unknown = self._stored.get(record.id, (0, []))
            await self._shared.replace_in_catalog(record, encode_with(record, unknown), version)
        await self._refresh()

    async def delete(self, key: str) -> None:
        if stored := self._stored.get(key):
            await self._shared.delete_from_catalog(Delete(self._kind, key), stored[0])
        await self._refresh()

    def learn(self, key: str, version: int, text: str | None) -> None:
        if text is None:
            self._stored.pop(key, None)
            self._forget(key)
        elif self._stored.get(key, (0,))[0] != version:
            record = decode(self._kind, key, text)
            self._stored[key] = version, unknown_fields(text, record)
            self._tell(self.rows.get(key), record)
            self._remember(record)


class SharedTables(Tables):
    """`refresh` costs one small query when nothing has changed."""

    def __init__(self, cache: SqliteRepository, repository: NodeRepository, lease: Lease) -> None:
        super().__init__(cache)
        self.repository = self._shared = repository
        self._database, self._lease = repository.database, lease
        self.refresh = Coalesced(self._refresh)
        templates = self.templates = SharedTable(repository, Template, self.refresh)
        secrets = self.secrets = SharedTable(repository, Secret, self.refresh)
        self._by_name: dict[str, SharedTable[Any]] = {
            each.name: each for each in (templates, secrets)
        }
        self.losses = Table(repository, "losses", Loss)
        self.jobs = Table(repository, "jobs", JobRecord)
        self._catalog_version = self.teams_version = 0

    async def load(self) -> None:
        await self.refresh()
        await self.jobs.load()
        await self.layers.load()

    @contextlib.asynccontextmanager
    async def turn(self, name: str) -> AsyncIterator[None]:
        """A turn only spares work. If its holder is cut off, two nodes may do the same."""

        async def keep() -> None:
            while True:
                await asyncio.sleep(_TURN_POLL_S)
                await self._take_turn(name)

        while not await self._take_turn(name):
            await asyncio.sleep(_TURN_POLL_S)
        keeping = watched(keep_running(keep))
        try:
            await self.refresh()
            yield
        finally:
            keeping.cancel()
            with contextlib.suppress(Unavailable):  # It expires by itself.
                sql = "DELETE FROM turns WHERE name = $1 AND lease = $2"
                await self._database.value(sql, name, self._lease.number)

    async def _take_turn(self, name: str) -> bool:
        async with self._database.transaction() as db:
            await self._lease.require(db)
            sql = """INSERT INTO turns VALUES ($1, $2, now() + $3 * interval '1 s')
                ON CONFLICT (name) DO UPDATE SET lease = $2, expires = excluded.expires
                WHERE turns.lease = $2 OR turns.expires < now() RETURNING true"""
            return bool(await db.fetchval(sql, name, self._lease.number, _TURN_S))

    async def _refresh(self) -> None:
        sql = "SELECT catalog, forgotten, teams FROM versions"
        [(catalog, forgotten, teams)] = await self._database.rows(sql)
        if teams != self.teams_version:
            await self._load_limits()
            self.teams_version = teams
        if catalog != self._catalog_version:
            follows = forgotten <= self._catalog_version < catalog
            await self._load_catalog(self._catalog_version if follows else 0)
            self._catalog_version = catalog

    async def _load_limits(self) -> None:
        rows = await self._database.rows(
            """SELECT name, max_sandboxes, max_disk_mib, max_memory_mib, max_vcpus, max_timeout_s,
                suspended FROM teams"""
        )
        self._shared.limits.clear()
        self._shared.limits.update({name: Limits(*limits) for name, *limits in rows})

    async def _load_catalog(self, after: int) -> None:
        sql = "SELECT kind, id, version, record FROM catalog WHERE version > $1 ORDER BY version"
        async with self._database.connection(*(() if after else (_LOADING_S,))) as db:
            rows = await db.fetch(sql, after)
        if not after:
            present = {(kind, key) for kind, key, _, _ in rows}
            for name, table in self._by_name.items():
                for key in [each for each in table.rows if (name, each) not in present]:
                    table.learn(key, 0, None)
        for kind, key, version, text in rows:
            if kind in self._by_name:  # A newer release may have more kinds.
                self._by_name[kind].learn(key, version, text)
