"""Deletes the rows that nothing needs, and then the objects that no row names.

It skips locked rows, so it waits neither for a node nor for another sweep. It deletes a row in a
later statement than the one that locks it, which therefore sees all that came to rely on the row.
"""

import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from engine.cluster.archive.objects import BATCH, Objects
from engine.cluster.postgres import Postgres

Referenced = Callable[[Collection[str]], Awaitable[set[str]]]

_CUTOFF = "now() - make_interval(secs => $1)"


def is_base(column: str) -> str:
    """Return the SQL condition that a checkpoint is some row's base.

    Most rows share a few bases, so for a plain EXISTS the planner would scan the whole table.
    """
    nearest = f"SELECT base FROM checkpoints child WHERE base >= {column} ORDER BY base LIMIT 1"
    return f"coalesce(({nearest}) = {column}, false)"


@dataclass(frozen=True)
class Sweep:
    database: Postgres
    objects: Objects
    prefix: str
    grace_s: float

    async def run(self, referenced: Referenced) -> None:
        last, sql = "", f"SELECT id FROM checkpoints WHERE id > $1 ORDER BY id LIMIT {BATCH}"
        while ids := [each[0] for each in await self.database.rows(sql, last)]:
            last, named = ids[-1], await referenced(ids)
            await self._mark(ids, named)
            await self._delete_checkpoints(set(ids) - named)
        await self._delete_parts()
        await self._delete_uploads()
        await self._delete_objects()

    async def _mark(self, ids: list[str], named: set[str]) -> None:
        await self.database.value(
            """UPDATE checkpoints
                SET unnamed_since = CASE WHEN unnamed_since IS NULL THEN now() END
                WHERE id IN (
                    SELECT id FROM checkpoints
                    WHERE id = ANY($1) AND (id = ANY($2)) = (unnamed_since IS NOT NULL)
                    FOR NO KEY UPDATE SKIP LOCKED
                )""",
            ids,
            list(named),
        )

    async def _delete_checkpoints(self, unnamed: set[str]) -> None:
        await self._delete(
            "checkpoints",
            "id",
            f"id = ANY($2) AND unnamed_since <= {_CUTOFF} AND NOT {is_base('checkpoints.id')}",
            list(unnamed),
        )

    async def _delete_parts(self) -> None:
        unused = "NOT EXISTS (SELECT FROM archive_uses WHERE part = hash)"
        await self._delete("archive_parts", "hash", f"added <= {_CUTOFF} AND {unused}")

    async def _delete_uploads(self) -> None:
        await self._delete("archive_uploads", "id", f"began <= {_CUTOFF}")

    async def _delete(self, table: str, key: str, condition: str, *values: object) -> None:
        values, rows = (self.grace_s, *values), f"FROM {table} WHERE {condition}"
        while True:
            async with self.database.transaction() as connection:
                sql = f"SELECT {key} {rows} LIMIT {BATCH} FOR UPDATE SKIP LOCKED"
                locked = [each[0] for each in await connection.fetch(sql, *values)]
                if not locked:
                    return
                sql = f"DELETE {rows} AND {key} = ANY(${len(values) + 1})"
                await connection.execute(sql, *values, locked)

    async def _delete_objects(self) -> None:
        cutoff = time.time() - self.grace_s
        async for batch in self.objects.each_batch(self.prefix):
            uploads = {
                key: key.rpartition("/")[2].partition(".")[0]
                for key, written_at in batch
                if written_at <= cutoff
            }
            # One statement, so that an upload that ends meanwhile is seen in some table.
            found = await self.database.rows(
                """SELECT id FROM archive_uploads WHERE id = ANY($1)
                    UNION ALL SELECT upload FROM checkpoints WHERE upload = ANY($1)
                    UNION ALL SELECT upload FROM archive_parts WHERE upload = ANY($1)""",
                list(set(uploads.values())),
            )
            live = {each[0] for each in found}
            await self.objects.delete([key for key, each in uploads.items() if each not in live])
