"""The engine's view of its records.

Sandboxes can number in the millions, so they stay in the repository and are queried. The other
kinds are also kept in memory, where the catalog, the vault and the builds read them.
"""

import collections
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from engine.records import JobRecord, Layer, Loss, SandboxRecord, Secret, Template
from engine.store.repository import Delete, Kind, Place, Put, Repository, SandboxQuery
from engine.store.sqlite import SqliteRepository

_BATCH = 100
_T = TypeVar("_T")


class Table(Generic[Kind]):
    """A copy in memory of all the records of one kind. Changes go to the repository first."""

    def __init__(self, database: Repository, name: str, kind: type[Kind]) -> None:
        self._repository, self.name = database, name
        self._kind: type[Kind] = kind
        self.rows: dict[str, Kind] = {}
        self._by_owner: dict[str, dict[str, Kind]] = collections.defaultdict(dict)
        self._followers: list[Callable[[Kind | None, Kind | None], None]] = []

    def owned_by(self, owner: str) -> list[Kind]:
        return list(self._by_owner.get(owner, {}).values())

    def follow(self, on_change: Callable[[Kind | None, Kind | None], None]) -> None:
        """Call `on_change` with the old and the new row at each change, and now for every row."""
        self._followers.append(on_change)
        for record in self.rows.values():
            on_change(None, record)

    async def load(self) -> None:
        for record in await self._repository.load(self._kind):
            self._remember(record)

    async def change(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Run `work`, which reads rows and then puts one, with no `await` in between.

        In a cluster it runs again if another node has changed that row first.
        """
        return await work()

    async def put(self, *records: Kind) -> None:
        await self._repository.commit(*map(Put, records))
        for record in records:
            self._tell(self.rows.get(record.id), record)
            self._remember(record)

    async def delete(self, key: str) -> None:
        await self._repository.commit(Delete(self._kind, key))
        self._forget(key)

    def _forget(self, key: str) -> None:
        if old := self.rows.pop(key, None):
            del self._by_owner[old.owner][key]
            self._tell(old, None)

    def _remember(self, record: Kind) -> None:
        self.rows[record.id] = self._by_owner[record.owner][record.id] = record

    def _tell(self, old: Kind | None, new: Kind | None) -> None:
        for on_change in self._followers:
            on_change(old, new)


class SandboxTable(Mapping[str, SandboxRecord]):
    """The sandboxes' records, for callers that cannot await. Each read queries the database."""

    def __init__(self, repository: SqliteRepository) -> None:
        self._repository = repository
        self.rows: Mapping[str, SandboxRecord] = self

    def __getitem__(self, key: str) -> SandboxRecord:
        if record := self._repository.get_now(SandboxRecord, key):
            return record
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._repository.ids_now(SandboxRecord))

    def __len__(self) -> int:
        return len(self._repository.ids_now(SandboxRecord))

    def owned_by(self, owner: str, after: Place | None, ascending: bool) -> Iterator[SandboxRecord]:
        query = SandboxQuery(ascending=ascending)
        while records := self._repository.page_now(owner, query, after, _BATCH):
            yield from records
            after = records[-1].started_at, records[-1].id

    async def put(self, *records: SandboxRecord) -> None:
        await self._repository.commit(*map(Put, records))

    async def delete(self, key: str) -> None:
        await self._repository.commit(Delete(SandboxRecord, key))


class Tables:
    def __init__(self, database: SqliteRepository) -> None:
        self.repository: Repository = database
        self.close = database.close
        self.sandboxes = SandboxTable(database)
        self.templates = Table(database, "templates", Template)
        self.secrets = Table(database, "secrets", Secret)
        self.losses = Table(database, "losses", Loss)
        self.jobs = Table(database, "jobs", JobRecord)
        self.layers = Table(database, "layers", Layer)

    @classmethod
    async def open(cls, path: Path) -> "Tables":
        tables = cls(await SqliteRepository.open(path))
        try:
            await tables.templates.load()
            await tables.secrets.load()
            await tables.losses.load()
            await tables.jobs.load()
            await tables.layers.load()
        except BaseException:
            await tables.close()
            raise
        return tables

    def turn(self, name: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Wait until no other node does the work `name`, and see what such a node has recorded."""
        return contextlib.nullcontext()

    def referenced_checkpoints(self) -> set[str]:
        """Return every checkpoint that a record names. This reads all the records."""
        return self.checkpoints_of(None) | {
            each.checkpoint_id for each in self.layers.rows.values()
        }

    def checkpoints_of(self, owner: str | None) -> set[str]:
        """Return the checkpoints of an owner's sandboxes and templates, or of everyone's."""
        sandboxes, templates = self.sandboxes.values(), self.templates.rows.values()
        found = {each.checkpoint_id for each in sandboxes if owner in (None, each.owner)}
        for template in (each for each in templates if owner in (None, each.owner)):
            found.update(template.checkpoint_ids)
        return found
