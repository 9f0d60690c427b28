"""The rows that say which checkpoints are in the object store, and the keys of their objects.

Each attempt to store something is an upload, whose random id begins the keys of its objects. That
id is in `archive_uploads` before the first object is written, and moves to `checkpoints` or
`archive_parts` after the last. So an object whose upload is in none of them is garbage for good.
"""

import secrets
from collections.abc import Collection
from typing import NamedTuple

from engine.cluster.archive.objects import Objects, outage
from engine.cluster.archive.sweep import Referenced, Sweep, is_base
from engine.cluster.postgres import Connection, Postgres

_MIGRATIONS = [
    """
    CREATE TABLE archive (prefix text NOT NULL);
    INSERT INTO archive VALUES (gen_random_uuid());
    CREATE TABLE archive_uploads (id text PRIMARY KEY, began timestamptz NOT NULL DEFAULT now());
    CREATE TABLE checkpoints (
        id text PRIMARY KEY,
        base text REFERENCES checkpoints,
        platform text NOT NULL,
        depth int NOT NULL DEFAULT 0,
        upload text UNIQUE,
        unnamed_since timestamptz
    );
    CREATE INDEX ON checkpoints (base);
    CREATE TABLE archive_parts (
        hash text PRIMARY KEY,
        upload text NOT NULL UNIQUE,
        added timestamptz NOT NULL DEFAULT now()
    );
    CREATE TABLE archive_uses (
        checkpoint text REFERENCES checkpoints ON DELETE CASCADE,
        part text REFERENCES archive_parts,
        PRIMARY KEY (checkpoint, part)
    );
    CREATE INDEX ON archive_uses (part);
    """
]


class Row(NamedTuple):
    id: str
    base: str | None
    platform: str  # Empty if it has no memory.
    depth: int  # How many bases lie below it.
    upload: str


class Swept(Exception):
    """A sweep has deleted an upload, or something that it relies on. Another try will work."""


class Archive:
    """All keys lie under a random prefix of the database's, so no other cluster's are touched."""

    def __init__(self, database: Postgres, objects: Objects, prefix: str) -> None:
        self._database, self.objects = database, objects
        self._marker, self._uploads = f"{prefix}/cluster", f"{prefix}/uploads"

    @classmethod
    async def open(cls, database: Postgres, objects: Objects) -> "Archive":
        """This needs the database, but not the object store."""
        await database.migrate("archive", _MIGRATIONS)
        return cls(database, objects, await database.value("SELECT prefix FROM archive"))

    async def check(self) -> None:
        """Raise `Unavailable` unless the object store can be written and read now."""
        await self._require_ours()
        key, content = self._key(secrets.token_hex(16), "check"), secrets.token_bytes(16)
        await self.objects.put(key, content)
        if await self.objects.get(key, 2**20) != content:
            raise outage("it does not return what was written")
        await self.objects.delete([key])

    async def sweep(self, referenced: Referenced, grace_s: float = 86400) -> None:
        """Delete what nothing has needed for `grace_s`, counted from the sweep that first saw so.

        `referenced` returns those of the given checkpoints that a record names.
        """
        await Sweep(self._database, self.objects, self._uploads, grace_s).run(referenced)

    async def find(self, checkpoint_id: str) -> Row | None:
        found = await self._database.row(
            "SELECT id, base, platform, depth, upload FROM checkpoints WHERE id = $1", checkpoint_id
        )
        return Row(*found) if found else None

    async def archived(self, ids: Collection[str]) -> set[str]:
        return await self._select("SELECT id FROM checkpoints WHERE id = ANY($1)", ids)

    async def bases_in_use(self, ids: Collection[str]) -> set[str]:
        sql = f"SELECT given FROM unnest($1::text[]) given WHERE {is_base('given')}"
        return await self._select(sql, ids)

    async def renew(self, ids: Collection[str]) -> set[str]:
        """Return those that are archived, and give each a whole grace period to be named in."""
        found = await self._database.rows(
            "SELECT id, unnamed_since IS NULL FROM checkpoints WHERE id = ANY($1)", list(ids)
        )
        safe = {name for name, is_safe in found if is_safe}
        return safe | await self._select(
            "UPDATE checkpoints SET unnamed_since = NULL WHERE id = ANY($1) RETURNING id",
            {name for name, _ in found} - safe,
        )

    async def find_parts(self, hashes: Collection[str]) -> dict[str, str]:
        """Return the upload of each part that is archived."""
        sql = "SELECT hash, upload FROM archive_parts WHERE hash = ANY($1)"
        found = await self._database.rows(sql, list(hashes)) if hashes else []
        return {each["hash"]: each["upload"] for each in found}

    async def begin_upload(self) -> str:
        await self._require_ours()
        upload = secrets.token_hex(16)
        await self._database.value("INSERT INTO archive_uploads VALUES ($1)", upload)
        return upload

    async def add_part(self, part_hash: str, upload: str) -> None:
        async with self._database.transaction() as connection:
            await _end_upload(connection, upload)
            await connection.execute(
                "INSERT INTO archive_parts VALUES ($1, $2) ON CONFLICT DO NOTHING",
                part_hash,
                upload,
            )

    async def add(self, row: Row, part_hashes: set[str]) -> None:
        async with self._database.transaction() as connection:
            await _end_upload(connection, row.upload)
            bases = await connection.fetch(
                "SELECT FROM checkpoints WHERE id = $1 FOR KEY SHARE", row.base
            )
            parts = await connection.fetch(
                "SELECT FROM archive_parts WHERE hash = ANY($1) FOR KEY SHARE", list(part_hashes)
            )
            if (row.base and not bases) or len(parts) < len(part_hashes):
                raise Swept
            await connection.execute(
                """WITH added AS (
                    INSERT INTO checkpoints VALUES ($1, $2, $3, $4, $5)
                    ON CONFLICT DO NOTHING RETURNING id
                ) INSERT INTO archive_uses SELECT id, unnest($6::text[]) FROM added""",
                *row,
                list(part_hashes),
            )

    async def put(self, upload: str, name: str, content: bytes) -> None:
        await self.objects.put(self._key(upload, name), content)

    async def get(self, upload: str, name: str, most_bytes: int) -> bytes:
        """Return an object, or raise ValueError with what is wrong."""
        content = await self.objects.get(self._key(upload, name), most_bytes)
        if content is None:
            await self._require_ours()
            raise ValueError("is missing")
        return content

    def _key(self, upload: str, name: str) -> str:
        return f"{self._uploads}/{upload[:2]}/{upload}.{name}"

    async def _require_ours(self) -> None:
        """Take a wrong bucket, or a directory that is not mounted, for an outage."""
        if await self.objects.get(self._marker, 2**20) is not None:
            return
        if not await self._database.value("SELECT EXISTS (SELECT FROM checkpoints)"):
            await self.objects.put(self._marker, b"e2b-compat\n")
        elif await self.objects.get(self._marker, 2**20) is None:  # It may be new.
            raise outage(f"it lacks {self._marker}, so it is not where the checkpoints were put")

    async def _select(self, sql: str, ids: Collection[str]) -> set[str]:
        return {each[0] for each in await self._database.rows(sql, list(ids))} if ids else set()


async def _end_upload(connection: Connection, upload: str) -> None:
    sql = "DELETE FROM archive_uploads WHERE id = $1 RETURNING id"
    if not await connection.fetchval(sql, upload):
        raise Swept
