"""The engine's records: read from memory, and written through to SQLite."""

from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from engine.errors import HostError
from engine.records import Loss, SandboxRecord, Secret, Template
from engine.store.database import Database

_MIGRATIONS = (
    """
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE templates (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE secrets (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL);
    CREATE TABLE losses (id TEXT PRIMARY KEY, owner TEXT NOT NULL, record TEXT NOT NULL)
    """,
)
_Record = TypeVar("_Record", SandboxRecord, Template, Secret, Loss)


class Table(Generic[_Record]):
    def __init__(self, database: Database, name: str, kind: type[_Record]) -> None:
        self._database, self._name = database, name
        self._kind: type[_Record] = kind
        self.rows: dict[str, _Record] = {}

    async def load(self) -> None:
        for key, text in await self._database.read(
            f"SELECT id, record FROM {self._name} ORDER BY rowid"
        ):
            try:
                self.rows[key] = msgspec.json.decode(text, type=self._kind)
            except msgspec.MsgspecError as error:
                raise HostError(f"the database's record {key} is damaged: {error}") from error

    async def put(self, record: _Record) -> None:
        row = (record.id, record.owner, msgspec.json.encode(record).decode())
        await self._database.write((f"INSERT OR REPLACE INTO {self._name} VALUES (?, ?, ?)", row))
        self.rows[record.id] = record

    async def delete(self, key: str) -> None:
        await self._database.write((f"DELETE FROM {self._name} WHERE id = ?", (key,)))
        self.rows.pop(key, None)


class Tables:
    def __init__(self, database: Database) -> None:
        self.close = database.close
        self.sandboxes = Table(database, "sandboxes", SandboxRecord)
        self.templates = Table(database, "templates", Template)
        self.secrets = Table(database, "secrets", Secret)
        self.losses = Table(database, "losses", Loss)

    @classmethod
    async def open(cls, path: Path) -> "Tables":
        tables = cls(await Database.open(path, _MIGRATIONS))
        try:
            await tables.sandboxes.load()
            await tables.templates.load()
            await tables.secrets.load()
            await tables.losses.load()
        except BaseException:
            await tables.close()
            raise
        return tables

    def referenced_checkpoints(self) -> set[str]:
        referenced = {record.checkpoint_id for record in self.sandboxes.rows.values()}
        for template in self.templates.rows.values():
            for build in template.builds.values():
                referenced.update(build.booted.values(), [build.checkpoint_id])
        return referenced
