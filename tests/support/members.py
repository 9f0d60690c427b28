"""A cluster's nodes and fronts as the database sees them, with no process and no VM."""

import asyncio
import contextlib

from engine.cluster import ClusterConfig, NodeConfig, Postgres, connect
from engine.cluster.front.upkeep import Upkeep
from engine.cluster.members import Report
from engine.cluster.node.lease import Lease
from engine.cluster.node.repository import NodeRepository
from engine.cluster.node.tables import SharedTables
from engine.cluster.postgres import TIMEOUT_S
from engine.cluster.repository import PostgresRepository
from engine.errors import Unavailable
from engine.records import SandboxRecord, State
from engine.store.sqlite import SqliteRepository
from tests.support.records import sandbox_record

LEASE_S = 120


def running(name, owner="a", **fields):
    return sandbox_record(name, owner, state=State.RUNNING, **fields)


class Line(Postgres):
    """One node's way to the database, which can hold up a call or lose its answer."""

    def __init__(self, database):
        super().__init__(database._pool)
        self.loses_next_answer, self._gate = False, None

    @contextlib.asynccontextmanager
    async def connection(self, timeout_s=TIMEOUT_S):
        loses, gate = self.loses_next_answer, self._gate
        self.loses_next_answer, self._gate = False, None
        if gate:
            await gate.wait()
        async with super().connection(timeout_s) as connection:
            yield connection
        if loses:
            raise Unavailable("the answer was lost")

    @contextlib.asynccontextmanager
    async def overtaken(self, call):
        """Begin `call`, but let it reach the database only after the block. Yield its task."""
        gate = self._gate = asyncio.Event()
        late = asyncio.ensure_future(call)
        while self._gate:
            await asyncio.sleep(0)
        yield late
        gate.set()
        await asyncio.wait([late])


class Node:
    def __init__(self, name, database, cache):
        self.line = Line(database)
        self.lease = Lease(database, name, NodeConfig(name, "127.0.0.1", 1), LEASE_S)
        self.repository = NodeRepository(self.line, self.lease, cache)
        self.tables = SharedTables(cache, self.repository, self.lease)


class Members(contextlib.AsyncExitStack):
    async def open(self, url, directory):
        config = ClusterConfig(url, str(directory), b"key", LEASE_S)
        self.cluster = await self.enter_async_context(connect(config, 8, patient=False))
        self.database = self.cluster.database
        self.records = PostgresRepository(self.database)  # It has no fences.
        self._cache = await SqliteRepository.open(directory / "cache.db")
        self.push_async_callback(self._cache.close)
        return self

    async def node(self, name, **report):
        node = Node(name, self.database, self._cache)
        await node.lease.take(Report(**{"state": "open", **report}))
        await node.tables.load()
        return node

    def upkeep(self):
        return Upkeep(self.cluster, locator=None, keeps_history=True)

    async def silence(self, name, seconds):
        """Make it as if the node had last renewed its lease that long ago."""
        sql = """WITH seen AS (
            UPDATE nodes SET seen_at = now() - $2 * interval '1 s' WHERE id = $1 RETURNING seen_at)
            UPDATE leases SET expires = (TABLE seen) + $3 * interval '1 s' WHERE node = $1"""
        await self.database.value(sql, name, seconds, LEASE_S)

    async def stored(self, sandbox_id):
        """Return the sandbox's record, and the name of the node that holds it."""
        sql = "SELECT leases.node FROM sandboxes JOIN leases ON lease = leases.id"
        holder = await self.database.value(f"{sql} WHERE sandboxes.id = $1", sandbox_id)
        return await self.records.get(SandboxRecord, sandbox_id), holder
