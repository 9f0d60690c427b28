"""The tables of `sandboxes.db`, and how a record becomes a row.

The JSON in the column `record` is the truth. The other columns are copied from it, and triggers
keep the tables `labels`, `holds`, `windows` and `totals` in step, so one statement changes it all.
"""

import aiosqlite
import msgspec

from engine.errors import HostError
from engine.records import (
    EventRecord,
    JobRecord,
    Layer,
    Loss,
    SandboxRecord,
    Secret,
    State,
    Template,
)
from engine.store import labels
from engine.store.database import Migration
from engine.store.repository import Kind, Record

TABLES: dict[type[Record], str] = {
    SandboxRecord: "sandboxes",
    Template: "templates",
    Secret: "secrets",
    Loss: "losses",
    JobRecord: "jobs",
    Layer: "layers",
    EventRecord: "events",
}


def decode(kind: type[Kind], key: str, text: str) -> Kind:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.MsgspecError as error:
        raise HostError(f"the database's record {key} is damaged: {error}") from error


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def search_columns(record: Record) -> dict[str, object]:
    match record:
        case SandboxRecord():
            return {
                "paused": record.state is State.PAUSED,
                "started_at": record.started_at,
                "deadline": record.deadline,
                "labels": as_json(sorted(labels.of_sandbox(record))),
                "checkpoints": as_json([record.checkpoint_id]),
            }
        case Template():
            return {"checkpoints": as_json(sorted(record.checkpoint_ids))}
        case Layer():
            return {"checkpoint_id": record.checkpoint_id}
    return {}


def _triggers(name: str, table: str, columns: str, *, add: str, remove: str) -> list[str]:
    """Run `add` for each new row, `remove` for each old one, and both when `columns` change."""
    old, new = (", ".join(f"{row}.{each}" for each in columns.split()) for row in ("OLD", "NEW"))
    return [
        f"CREATE TRIGGER {name}_insert AFTER INSERT ON {table} BEGIN {add}; END",
        f"CREATE TRIGGER {name}_delete AFTER DELETE ON {table} BEGIN {remove}; END",
        f"""CREATE TRIGGER {name}_update AFTER UPDATE ON {table} WHEN ({old}) IS NOT ({new})
            BEGIN {remove}; {add}; END""",
    ]


def _holding_triggers(table: str) -> list[str]:
    old = "owner = OLD.owner AND checkpoint_id IN (SELECT value FROM json_each(OLD.checkpoints))"
    return _triggers(
        f"holds_of_{table}",
        table,
        "owner checkpoints",
        add="""INSERT INTO holds SELECT value, NEW.owner, 1, NULL FROM json_each(NEW.checkpoints)
            WHERE true ON CONFLICT DO UPDATE SET holders = holders + 1""",
        remove=f"""UPDATE holds SET holders = holders - 1 WHERE {old};
            DELETE FROM holds WHERE {old} AND holders = 0 AND windows IS NULL""",
    )


_SEARCH_TABLES = (
    "ALTER TABLE sandboxes ADD COLUMN paused INTEGER",
    "ALTER TABLE sandboxes ADD COLUMN started_at REAL",
    "ALTER TABLE sandboxes ADD COLUMN deadline REAL",
    "ALTER TABLE sandboxes ADD COLUMN labels TEXT",
    "ALTER TABLE sandboxes ADD COLUMN checkpoints TEXT",
    "ALTER TABLE templates ADD COLUMN checkpoints TEXT",
    "ALTER TABLE layers ADD COLUMN checkpoint_id TEXT",
    "CREATE INDEX unpaused_sandboxes ON sandboxes (paused) WHERE paused = 0",
    "CREATE INDEX paused_deadlines ON sandboxes (deadline) WHERE paused = 1 AND deadline NOTNULL",
    "CREATE INDEX layers_by_checkpoint ON layers (checkpoint_id)",
    """CREATE TABLE labels (
        label INTEGER, paused INTEGER, started_at REAL, id TEXT,
        PRIMARY KEY (label, paused, started_at, id)) WITHOUT ROWID""",
    # How many of an owner's sandboxes and templates name a checkpoint, and what it was charged.
    """CREATE TABLE holds (
        checkpoint_id TEXT NOT NULL, owner TEXT NOT NULL, holders INTEGER NOT NULL, windows TEXT,
        PRIMARY KEY (checkpoint_id, owner))""",
    "CREATE INDEX unsettled_holds ON holds (owner) WHERE holders = 0 OR windows IS NULL",
    """CREATE TABLE windows (
        owner TEXT, number INTEGER, charges INTEGER NOT NULL,
        PRIMARY KEY (owner, number)) WITHOUT ROWID""",
    """CREATE TABLE totals (
        owner TEXT PRIMARY KEY, paused INTEGER NOT NULL, windows INTEGER NOT NULL) WITHOUT ROWID""",
    *_triggers(
        "labels",
        "sandboxes",
        "labels paused started_at",
        add="""INSERT INTO labels
            SELECT value, NEW.paused, NEW.started_at, NEW.id FROM json_each(NEW.labels)""",
        remove="""DELETE FROM labels WHERE label IN (SELECT value FROM json_each(OLD.labels))
            AND paused = OLD.paused AND started_at = OLD.started_at AND id = OLD.id""",
    ),
    *_triggers(
        "paused_total",
        "sandboxes",
        "owner paused",
        add="""INSERT INTO totals SELECT NEW.owner, 1, 0 WHERE NEW.paused
            ON CONFLICT DO UPDATE SET paused = paused + 1""",
        remove="UPDATE totals SET paused = paused - 1 WHERE owner = OLD.owner AND OLD.paused",
    ),
    *_holding_triggers("sandboxes"),
    *_holding_triggers("templates"),
    """CREATE TRIGGER charge AFTER UPDATE OF windows ON holds BEGIN
        INSERT INTO windows SELECT NEW.owner, value, 1 FROM json_each(NEW.windows)
            WHERE true ON CONFLICT DO UPDATE SET charges = charges + 1; END""",
    """CREATE TRIGGER refund AFTER DELETE ON holds WHEN OLD.windows NOTNULL BEGIN
        UPDATE windows SET charges = charges - 1
            WHERE owner = OLD.owner AND number IN (SELECT value FROM json_each(OLD.windows));
        DELETE FROM windows WHERE charges = 0
            AND owner = OLD.owner AND number IN (SELECT value FROM json_each(OLD.windows)); END""",
    *_triggers(
        "windows_total",
        "windows",
        "owner",
        add="""INSERT INTO totals VALUES (NEW.owner, 0, 1)
            ON CONFLICT DO UPDATE SET windows = windows + 1""",
        remove="UPDATE totals SET windows = windows - 1 WHERE owner = OLD.owner",
    ),
)


async def _add_search_tables(connection: aiosqlite.Connection) -> None:
    for statement in _SEARCH_TABLES:
        await connection.execute_fetchall(statement)
    sandbox_columns = ("paused", "started_at", "deadline", "labels", "checkpoints")
    await _fill_in(connection, SandboxRecord, *sandbox_columns)
    await _fill_in(connection, Template, "checkpoints")
    await _fill_in(connection, Layer, "checkpoint_id")


async def _fill_in(connection: aiosqlite.Connection, kind: type[Kind], *columns: str) -> None:
    table, last = TABLES[kind], ""
    select = f"SELECT id, record FROM {table} WHERE id > ? ORDER BY id LIMIT 200"
    update = f"UPDATE {table} SET {', '.join(f'{each} = :{each}' for each in columns)}"
    while rows := list(await connection.execute_fetchall(select, (last,))):
        values = [search_columns(decode(kind, key, text)) | {"id": key} for key, text in rows]
        await connection.executemany(f"{update} WHERE id = :id", values)
        last = rows[-1][0]


MIGRATIONS: tuple[Migration, ...] = (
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
    _add_search_tables,
    # A queue, which needs no index of its ids.
    "CREATE TABLE events (id TEXT NOT NULL, owner TEXT NOT NULL, record TEXT NOT NULL)",
)
