"""The engine's records: read from memory, and written through to SQLite."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from engine.errors import HostError
from engine.records import JobRecord, Layer, Loss, SandboxRecord, Secret, Template
from engine.store.database import Database

_MIGRATIONS = (
    """
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE templates (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE secrets (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE losses (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL)
    """,
    """
    CREATE TABLE jobs (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE layers (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL)
    """,
)
_Record = TypeVar("_Record", SandboxRecord, Template, Secret, Loss, JobRecord, Layer)


class Table(Generic[_Record]):
    def __init__(self, database: Database, name: str, kind: type[_Record]) -> None:
        self._database, self._name = database, name
        self._kind: type[_Record] = kind
        self.rows: dict[str, _Record] = {}
        self._followers: list[Callable[[_Record | None, _Record | None], None]] = []

    def follow(self, on_change: Callable[[_Record | None, _Record | None], None]) -> None:
        """It is told each row as it was and as it is, beginning with those that are there."""
        self._followers.append(on_change)
        for record in self.rows.values():
            on_change(None, record)

    async def load(self) -> None:
        for key, text in await self._database.read(
            f"SELECT id, record FROM {self._name} ORDER BY rowid"
        ):
            try:
                self.rows[key] = msgspec.json.decode(text, type=self._kind)
            except msgspec.MsgspecError as error:
                raise HostError(f"the database's record {key} is damaged: {error}") from error

    async def put(self, *records: _Record) -> None:
        sql = f"INSERT OR REPLACE INTO {self._name} VALUES (?, ?, ?)"
        rows = ((each.id, each.owner, msgspec.json.encode(each).decode()) for each in records)
        await self._database.write(*((sql, row) for row in rows))
        for record in records:
            self._tell(self.rows.get(record.id), record)
            self.rows[record.id] = record

    async def delete(self, key: str) -> None:
        await self._database.write((f"DELETE FROM {self._name} WHERE id = ?", (key,)))
        self._tell(self.rows.pop(key, None), None)

    def _tell(self, old: _Record | None, new: _Record | None) -> None:
        for on_change in self._followers:
            on_change(old, new)


class Tables:
    def __init__(self, database: Database) -> None:
        self.close = database.close
        self.sandboxes = Table(database, "sandboxes", SandboxRecord)
        self.templates = Table(database, "templates", Template)
        self.secrets = Table(database, "secrets", Secret)
        self.losses = Table(database, "losses", Loss)
        self.jobs = Table(database, "jobs", JobRecord)
        self.layers = Table(database, "layers", Layer)

    @classmethod
    async def open(cls, path: Path) -> "Tables":
        tables = cls(await Database.open(path, _MIGRATIONS))
        try:
            await tables.sandboxes.load()
            await tables.templates.load()
            await tables.secrets.load()
            await tables.losses.load()
            await tables.jobs.load()
            await tables.layers.load()
        except BaseException:
            await tables.close()
            raise
        return tables

    def referenced_checkpoints(self) -> set[str]:
        return self.checkpoints_of(None) | {
            each.checkpoint_id for each in self.layers.rows.values()
        }

    def checkpoints_of(self, owner: str | None) -> set[str]:
        """Those of its sandboxes and templates, or of everyone's."""
        sandboxes, templates = self.sandboxes.rows.values(), self.templates.rows.values()
        found = {each.checkpoint_id for each in sandboxes if owner in (None, each.owner)}
        for template in (each for each in templates if owner in (None, each.owner)):
            found.update(template.checkpoint_ids)
        return found
