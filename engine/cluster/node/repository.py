"""A node's view of the cluster's records. It can write only the sandboxes that it holds."""

import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import asyncpg

from engine.cluster.archive.sweep import is_base
from engine.cluster.node.lease import Lease, fenced
from engine.cluster.postgres import Connection, Postgres, lock
from engine.cluster.repository import PostgresRepository, put_row, row_of
from engine.cluster.unknown_fields import UnknownField, encode_with, unknown_fields
from engine.errors import Conflict, Elsewhere, EngineError, Unavailable
from engine.records import JobRecord, SandboxRecord, Secret, Shape, State, Template
from engine.sandboxes.quotas import Limits, require_room
from engine.store.repository import Change, Delete, Kind, Put, Repository
from engine.store.schema import TABLES, decode

_IS_ARCHIVED = "EXISTS (SELECT FROM checkpoints WHERE checkpoints.id = checkpoint_id)"


class Held(NamedTuple):
    """A sandbox's row, as this node last knew it to be."""

    serial: int
    record: SandboxRecord
    unknown: list[UnknownField]

    @classmethod
    def of(cls, key: str, serial: int, text: str) -> "Held":
        record = decode(SandboxRecord, key, text)
        return cls(serial, record, unknown_fields(text, record))


class _AlreadyDeleted(Exception):
    pass


class NodeRepository(PostgresRepository):
    """While the node holds a sandbox, its memory is the truth.

    A write that fails in an outage may have landed, or may land yet. The sandbox is then
    `doubtful`, and stays held until a write with a higher serial has put the row right.
    """

    def __init__(self, database: Postgres, lease: Lease, cache: Repository) -> None:
        super().__init__(database)
        self._lease, self._cache = lease, cache  # The build cache is this node's own.
        self.held: dict[str, Held] = {}
        self.doubtful: set[str] = set()
        self.limits: dict[str, Limits] = {}
        # Called with the checkpoint of a pause whose sandbox runs on, although the row may say not.
        self.on_doubtful_pause: Callable[[str], object] = lambda _: None
        self._serial = time.time_ns()

    async def load(self, kind: type[Kind]) -> list[Kind]:
        assert kind is JobRecord, "a node loads only its own builds"
        sql = "SELECT id, record FROM jobs WHERE node = $1 ORDER BY number"
        return [decode(kind, *row) for row in await self.database.rows(sql, self._lease.node_id)]

    async def unfinished_jobs(self) -> list[JobRecord]:
        sql = "SELECT id, record FROM jobs WHERE lease = $1 AND NOT finished"
        return [
            decode(JobRecord, *row) for row in await self.database.rows(sql, self._lease.number)
        ]

    async def verify(self) -> None:
        await self._cache.verify()

    async def unpaused(self) -> list[SandboxRecord]:
        """Take hold again of what ran here before a restart."""
        sql = "SELECT id, serial, record, state FROM sandboxes WHERE lease = $1"
        for key, serial, text, state in await self.database.rows(sql, self._lease.number):
            self._serial = max(self._serial, serial)
            if state != State.PAUSED:
                self.held[key] = Held.of(key, serial, text)
        return [each.record for each in self.held.values()]

    async def overdue(self, now: float, limit: int) -> list[str]:
        """Reserve them too, or every node would go after the same few."""
        sql = """UPDATE sandboxes SET lease = $1 WHERE id = ANY (ARRAY (
            SELECT id FROM sandboxes WHERE state = 'paused' AND deadline <= $2 AND lease IS NULL
            ORDER BY deadline LIMIT $3 FOR UPDATE SKIP LOCKED)) RETURNING id"""
        if not self._lease.is_fresh:
            return []
        return [key for (key,) in await self._leasing(sql, self._lease.number, now, limit)]

    async def referenced(self, checkpoint_ids: Collection[str]) -> set[str]:
        """A base counts too, since a difference is of no use without it."""
        sql = f"SELECT wanted FROM unnest($1::text[]) AS wanted WHERE {is_base('wanted')}"
        bases = {key for (key,) in await self.database.rows(sql, list(checkpoint_ids))}
        in_use = {each.record.checkpoint_id for each in self.held.values()} & {*checkpoint_ids}
        cached = await self._cache.referenced(checkpoint_ids)
        return bases | in_use | cached | await super().referenced(checkpoint_ids)

    async def unsettled(self, owner: str, ignoring: Collection[str], limit: int) -> dict[str, bool]:
        """Leave out what only another node can measure."""
        is_here = f"""EXISTS (SELECT FROM sandboxes WHERE checkpoint_id = holds.checkpoint_id
            AND node = '{self._lease.node_id}')"""
        return await self._unsettled(owner, ignoring, limit, f"({_IS_ARCHIVED} OR {is_here})")

    async def unarchived(self, checkpoint_ids: Collection[str]) -> set[str]:
        """Return those that a paused or suspended sandbox needs, and the object store lacks."""
        sql = f"""SELECT DISTINCT checkpoint_id FROM sandboxes WHERE checkpoint_id = ANY ($1)
            AND state <> 'running' AND NOT {_IS_ARCHIVED}"""
        return {key for (key,) in await self.database.rows(sql, list(checkpoint_ids))}

    async def claim(self, sandbox_id: str, *, even_if_suspended: bool) -> SandboxRecord | None:
        """Take hold of a sandbox that does not run. Return None if it does not exist."""
        sql = """UPDATE sandboxes SET lease = $2, serial = $3
            WHERE id = $1 AND coalesce(lease, $2) = $2
            AND (state = 'paused' OR state = 'suspended' AND $4) RETURNING serial, record"""
        values = sandbox_id, self._lease.number, self._next_serial(), even_if_suspended
        for row in await self._leasing(sql, *values):
            held = self.held[sandbox_id] = Held.of(sandbox_id, *row)
            return held.record
        if await self.get(SandboxRecord, sandbox_id):
            raise Elsewhere(f"sandbox {sandbox_id} is on another node")
        return None

    async def release(self, sandbox_id: str) -> None:
        """Let go of a sandbox that does not run, and is not doubtful."""
        self.held.pop(sandbox_id, None)  # First, since a release that fails may still land.
        sql = """UPDATE sandboxes SET lease = NULL
            WHERE id = $1 AND lease = $2 AND serial < $3 AND state <> 'running'"""
        await self.database.value(sql, sandbox_id, self._lease.number, self._next_serial())

    async def leased(self) -> dict[str, int]:
        """Return the serial of every row that names this node's lease."""
        sql = "SELECT id, serial FROM sandboxes WHERE lease = $1"
        return {row[0]: row[1] for row in await self.database.rows(sql, self._lease.number)}

    async def leased_row(self, sandbox_id: str) -> Held | None:
        sql = "SELECT id, serial, record FROM sandboxes WHERE id = $1 AND lease = $2"
        row = await self.database.row(sql, sandbox_id, self._lease.number)
        return Held.of(*row) if row else None

    async def commit(self, *changes: Change) -> None:
        """A change of a sandbox comes first, and there is at most one."""
        match changes[:1]:
            case [Put(SandboxRecord() as record)]:
                await self._commit_sandbox(record.id, record, changes[1:])
            case [Delete(kind, key)] if kind is SandboxRecord:
                await self._commit_sandbox(key, None, changes[1:])
            case _:
                await super().commit(*changes)

    async def apply(self, db: Connection, change: Change) -> None:
        match change:
            case Put(JobRecord() as job):
                await self._lease.require(db)
                place = {"lease": self._lease.number, "node": self._lease.node_id}
                await put_row(db, "jobs", row_of(job) | place, "NOT jobs.finished")
            case _:
                await super().apply(db, change)

    async def replace_in_catalog(self, record: Template | Secret, text: str, version: int) -> None:
        async with self.database.transaction() as db:
            await self._lease.require(db)
            await self._put_in_catalog(db, record, text, version)

    async def delete_from_catalog(self, change: Delete, version: int) -> None:
        sql = "SELECT true FROM catalog WHERE kind = $1 AND id = $2 AND version = $3"
        async with self.database.transaction() as db:
            await self._lease.require(db)
            await db.execute("SELECT FROM versions FOR UPDATE")  # As every change of it does first.
            if not await db.fetchval(sql, TABLES[change.kind], change.id, version):
                raise Conflict(f"'{change.id}' was changed meanwhile; try again")
            await self.apply(db, change)

    async def require_room(self, db: Connection, owner: str, key: str, shape: Shape) -> None:
        """Refuse a sandbox that would take its team over a limit, counting every node's."""
        sql = """SELECT count(*), coalesce(sum(vcpus), 0), coalesce(sum(memory_mib), 0)
            FROM sandboxes WHERE owner = $1 AND state <> 'paused' AND id <> $2"""
        [(others, vcpus, memory_mib)] = await db.fetch(sql, owner, key)
        old = self.held[key].record if key in self.held else None
        old_shape = old.shape if old and old.state is not State.PAUSED else None
        limits = self.limits.get(owner, Limits())
        require_room(limits, others, Shape(vcpus, memory_mib), old_shape, shape)

    async def _commit_sandbox(
        self, key: str, record: SandboxRecord | None, others: tuple[Change, ...]
    ) -> None:
        serial, old = self._next_serial(), self.held.get(key)
        try:
            async with self.database.transaction() as db:
                if record:
                    await self._put_sandbox(db, record, serial)
                else:
                    await self._delete_sandbox(db, key, serial)
                for change in others:
                    await self.apply(db, change)
        except _AlreadyDeleted:
            pass
        except EngineError as error:
            if isinstance(error, Unavailable):
                self._doubt(key, old and old.record, record)
            raise
        self.doubtful.discard(key)
        if record:
            self.held[key] = Held(serial, record, old.unknown if old else [])
        else:
            self.held.pop(key, None)

    def _doubt(self, key: str, old: SandboxRecord | None, new: SandboxRecord | None) -> None:
        self.doubtful.add(key)
        if old and new and old.state is State.RUNNING and new.state is not State.RUNNING:
            self.on_doubtful_pause(new.checkpoint_id)

    async def _put_sandbox(self, db: Connection, record: SandboxRecord, serial: int) -> None:
        held, running = self.held.get(record.id), record.state is State.RUNNING
        counted = held and held.record.state is not State.PAUSED and held.record.shape
        limited = self.limits.get(record.owner, Limits()).caps_running
        if running and limited and counted != record.shape:
            await lock(db, f"limits of {record.owner}")
            await self.require_room(db, record.owner, record.id, record.shape)
        row = (
            row_of(record) | {"serial": serial} | ({"node": self._lease.node_id} if running else {})
        )
        if held is None:
            try:
                written = await put_row(
                    db, "sandboxes", row | {"lease": self._lease.number}, "false"
                )
            except asyncpg.ForeignKeyViolationError:
                written = False
        else:
            row["record"] = encode_with(record, held.unknown)
            columns = ", ".join(f"{name} = ${place}" for place, name in enumerate(row, 4))
            sql = f"UPDATE sandboxes SET {columns} WHERE id = $1 AND lease = $2 AND serial < $3"
            fence = record.id, self._lease.number, serial
            written = await db.fetchval(f"{sql} RETURNING true", *fence, *row.values())
        if not written:
            raise fenced()

    async def _delete_sandbox(self, db: Connection, key: str, serial: int) -> None:
        sql = "DELETE FROM sandboxes WHERE id = $1 AND lease = $2 AND serial < $3 RETURNING true"
        if not await db.fetchval(sql, key, self._lease.number, serial):
            exists = await db.fetchval("SELECT true FROM sandboxes WHERE id = $1", key)
            raise fenced() if exists else _AlreadyDeleted()

    async def _leasing(self, sql: str, *values: object) -> list[asyncpg.Record]:
        async with self.database.connection() as db:
            try:
                return await db.fetch(sql, *values)
            except asyncpg.ForeignKeyViolationError:
                raise fenced() from None

    def _next_serial(self) -> int:
        self._serial += 1
        return self._serial
