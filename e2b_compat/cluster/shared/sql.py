"""Runs the services' portable SQL on PostgreSQL, and stores any text there."""

import itertools
import re
from typing import Any

from e2b_compat.services.sql import Statement
from engine.cluster import Postgres

_BATCH = 5000


def escaped(value: Any) -> Any:
    """Replace NUL, which users' text can hold and PostgreSQL's cannot."""
    return value.replace("\1", "\1\2").replace("\0", "\1\3") if isinstance(value, str) else value


def unescaped(value: Any) -> Any:
    return value.replace("\1\3", "\0").replace("\1\2", "\1") if isinstance(value, str) else value


class PortableSql:
    """Takes `?` for a parameter, as SQLite does, and escapes text."""

    def __init__(self, database: Postgres) -> None:
        self._database = database

    async def read(self, sql: str, *parameters: object) -> list[Any]:
        rows = await self._database.rows(_numbered(sql), *map(escaped, parameters))
        return [tuple(map(unescaped, row)) for row in rows]

    async def write(self, *statements: Statement) -> None:
        if not statements:
            return
        async with self._database.transaction() as connection:
            for sql, alike in itertools.groupby(statements, lambda each: each[0]):
                rows = [tuple(map(escaped, parameters)) for _, parameters in alike]
                await connection.executemany(_numbered(sql), rows)

    async def close(self) -> None:
        await self._database.close()


def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


async def delete_all(database: Postgres, table: str, condition: str, *values: object) -> None:
    """Delete rows in batches, since there may be too many for the time that one call has."""
    sql = f"""WITH gone AS (DELETE FROM {table} WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {table} WHERE {condition} LIMIT {_BATCH} FOR UPDATE SKIP LOCKED))
        RETURNING 1) SELECT count(*) FROM gone"""
    while await database.value(sql, *values) == _BATCH:
        pass
