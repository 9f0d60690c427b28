"""Copies a stopped machine's directory `api/` into a cluster whose fronts are stopped too."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from e2b_compat.cluster.shared.schema import PUBLISHED_KEY, TOKEN_KEY, migrate_api
from e2b_compat.cluster.shared.sql import escaped
from e2b_compat.cluster.shared.webhook_store import decode_webhook
from e2b_compat.server import api_directory as files
from e2b_compat.services import bundle
from e2b_compat.services.credentials import DEFAULT_TEAM
from e2b_compat.services.teams import LIMIT_COLUMNS
from e2b_compat.services.webhooks import store
from engine import Database, explained
from engine.cluster import Connection, Keyring, Postgres

_COPYING_S = 3600
_BATCH = 2000


async def import_api(
    database: Postgres, keyring: Keyring, api_directory: Path, published_key: str
) -> None:
    """Copy keys, teams, idempotency keys and webhooks. If it is cut short, it can be repeated."""
    await migrate_api(database)
    async with contextlib.AsyncExitStack() as stack:

        async def opened(name: str, migrations: Sequence[str]) -> Database:
            source = await Database.open(api_directory / name, migrations, ballast=False)
            stack.push_async_callback(source.close)
            return source

        with explained(f"read {api_directory}"):
            token_key = (api_directory / files.TOKEN_KEY).read_bytes()
            (api_directory / files.DATABASE).stat()  # Opening would make an empty one.
            main, webhooks = await opened(files.DATABASE, bundle.MIGRATIONS), None
            if (api_directory / files.WEBHOOKS).exists():
                webhooks = await opened(files.WEBHOOKS, store.MIGRATIONS)
        async with database.transaction(_COPYING_S) as connection:
            teams = await _copy_teams_and_keys(main, connection)
            if webhooks:
                await _copy_webhooks(webhooks, connection, teams)
    await keyring.put(TOKEN_KEY, token_key)
    await keyring.put(PUBLISHED_KEY, published_key.encode())


async def _copy_teams_and_keys(source: Database, connection: Connection) -> set[str]:
    # Fronts that ran on the empty cluster have made a key. And since an earlier try, the machine
    # may have revoked keys, or deleted teams and webhooks.
    await connection.execute("DELETE FROM teams WHERE name <> $1", DEFAULT_TEAM)
    for table in ("api_keys", "api_webhooks", "api_creates"):
        await connection.execute(f"DELETE FROM {table}")
    teams = await source.read(f"SELECT name, created_at, {LIMIT_COLUMNS} FROM teams")
    await connection.executemany(
        f"""INSERT INTO teams (name, created_at, {LIMIT_COLUMNS})
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (name)
            DO UPDATE SET (created_at, {LIMIT_COLUMNS}) = ($2, $3, $4, $5, $6, $7, $8)""",
        [(*row, bool(suspended)) for *row, suspended in teams],
    )
    keys = await source.read("SELECT * FROM api_keys WHERE owner IN (SELECT name FROM teams)")
    await _insert(connection, "api_keys", keys)
    sql = f"SELECT rowid, * FROM idempotent_creates WHERE rowid > ? ORDER BY 1 LIMIT {_BATCH}"
    last = 0
    while rows := await source.read(sql, last):
        await _insert(connection, "api_creates", (row[1:] for row in rows))
        last = rows[-1][0]
    return {row[0] for row in teams}


async def _copy_webhooks(source: Database, connection: Connection, teams: set[str]) -> None:
    for text, position in await source.read("SELECT record, position FROM webhooks ORDER BY rowid"):
        if (webhook := decode_webhook(text)).team not in teams:
            continue
        attempts = await source.read("SELECT * FROM attempts WHERE webhook = ?", webhook.id)
        last = max((each[1] for each in attempts), default=0)
        row = webhook.id, webhook.team, text, webhook.enabled, position, last
        await _insert(connection, "api_webhooks", [row])
        rows = ((*each[:4], bool(each[4]), *each[5:]) for each in attempts)
        await _insert(connection, "api_attempts", rows)


async def _insert(connection: Connection, table: str, rows: Iterable[Sequence[object]]) -> None:
    """Fill a table's first columns, which are in the order that one machine has them in."""
    if stored := [tuple(map(escaped, row)) for row in rows]:
        values = ", ".join(f"${number + 1}" for number in range(len(stored[0])))
        sql = f"INSERT INTO {table} VALUES ({values}) ON CONFLICT DO NOTHING"
        await connection.executemany(sql, stored)
