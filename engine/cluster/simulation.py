"""Nodes for the benchmark, which ask of the database what a real node does, but start no VM."""

import asyncio
import contextlib
import functools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from engine.api import BuiltInStatus, brief
from engine.cluster.config import NodeConfig
from engine.cluster.connecting import Cluster
from engine.cluster.history import SharedHistory
from engine.cluster.members import Report, template_key
from engine.cluster.node.directory import BUILD_CACHE
from engine.cluster.node.lease import Lease
from engine.cluster.node.peers import Peers
from engine.cluster.node.presence import Presence
from engine.cluster.node.repository import NodeRepository
from engine.cluster.node.tables import SharedTables
from engine.cluster.postgres import Postgres
from engine.cluster.repository import PostgresRepository, row_of
from engine.config import HistoryConfig
from engine.errors import NotFound
from engine.history import events
from engine.history.entries import LogEntry, Sample
from engine.records import Cause, Environment, Options, SandboxRecord, Shape, State, new_id
from engine.sandboxes.usage import INTERVAL_S
from engine.store.repository import Delete, Put
from engine.store.sqlite import SqliteRepository
from engine.util.tasks import Tasks

_CAPACITY, _SHAPE = 1000, Shape(2, 512)
_TEMPLATES, _RECENT_TEMPLATES = 200, 16
_SAMPLES_AT_ONCE = 12  # A node writes each sandbox's samples once a minute.
_SETTING_UP_S = 600
_TEMPLATE_ID, _CHECKPOINT_ID, _BUILD_ID = new_id(), new_id(), new_id()


class Simulation:
    """Keeps `running` sandboxes in all: when there is one too many, the oldest times out."""

    def __init__(self, cluster: Cluster, cache: SqliteRepository, owner: str, running: int) -> None:
        self.cluster, self.cache, self.owner, self._running = cluster, cache, owner, running
        self.tasks = Tasks()
        self.nodes: list[SimulatedNode] = []
        self.places: dict[str, SimulatedNode] = {}  # Oldest first.

    async def fill(self) -> None:
        """Add the sandboxes in bulk, and update their history and the planner's statistics."""
        database, count = self.cluster.database, len(self.nodes)
        for number, node in enumerate(self.nodes):
            await node.fill(len(range(number, self._running, count)))
        places = [(key, node) for node in self.nodes for key in node.held]
        self.places = dict(random.sample(places, len(places)))
        history = await SharedHistory.open(
            database, PostgresRepository(database), HistoryConfig(), self.tasks
        )
        await history.totals([self.owner])  # A read first moves the events.
        async with database.connection(_SETTING_UP_S) as db:
            await db.execute("VACUUM ANALYZE")
            await db.execute("CHECKPOINT")

    def keep_steady(self) -> None:
        if len(self.places) > self._running:
            oldest = next(iter(self.places))
            self.tasks.spawn(self.places.pop(oldest).end(oldest, Cause("timeout")))


@contextlib.asynccontextmanager
async def simulate(
    cluster: Cluster, configs: list[NodeConfig], home: Path, owner: str, running: int
) -> AsyncIterator[list["SimulatedNode"]]:
    """The nodes take no sandboxes until the caller sets each one's `presence.is_ready`."""
    async with contextlib.AsyncExitStack() as stack:
        cache = await SqliteRepository.open(home / BUILD_CACHE)
        stack.push_async_callback(cache.close)
        simulation = Simulation(cluster, cache, owner, running)
        for config in configs:
            # As on a real node, the lease has a connection of its own.
            pools = [await Postgres.open(cluster.config.database, size) for size in (1, 3)]
            for pool in pools:
                stack.push_async_callback(pool.close)
            simulation.nodes.append(SimulatedNode(simulation, config, *pools))
            await simulation.nodes[-1].join()
        stack.push_async_callback(simulation.tasks.drain)
        stack.push_async_callback(simulation.tasks.stop_loops)
        await simulation.fill()
        for node in simulation.nodes:
            node.begin_chores()
        yield simulation.nodes


class SimulatedNode:
    """Of `NodeApi`, it has `create` and `kill`."""

    def __init__(
        self, simulation: Simulation, config: NodeConfig, for_lease: Postgres, database: Postgres
    ) -> None:
        self.id, self._simulation, self._database = new_id(), simulation, database
        self._lease = Lease(for_lease, self.id, config, simulation.cluster.config.lease_s)
        self._repository = NodeRepository(database, self._lease, simulation.cache)
        self._tables = SharedTables(simulation.cache, self._repository, self._lease)
        self._peers = Peers(simulation.cluster._replace(database=database), config, self.id)
        self.held, self._spawns, self._sampling_round = self._repository.held, 0, 0
        others = random.sample(range(_TEMPLATES), _RECENT_TEMPLATES - 1)
        names = ["base", *(f"simulated-template-{number}" for number in others)]
        self._templates = [template_key(simulation.owner, name) for name in names]
        self.presence = Presence(self._lease, Report())
        self.presence.describe = self._describe

    async def join(self) -> None:
        await self.presence.join()
        tasks = self._simulation.tasks
        history = await SharedHistory.open(self._database, self._repository, HistoryConfig(), tasks)
        self._recorder = history.recorder
        tasks.keep(functools.partial(_every, 1, self.presence.beat))

    async def fill(self, count: int) -> None:
        options, place = Options(3600), {"lease": self._lease.number, "node": self.id}
        records = [_record(self._simulation.owner, "base", options) for _ in range(count)]
        tables = {
            "sandboxes": [row_of(each) | place for each in records],
            "events": [row_of(events.describe(each, "created")) for each in records],
        }
        async with self._database.transaction(_SETTING_UP_S) as db:
            for name, rows in tables.items():
                values = [tuple(row.values()) for row in rows]
                await db.copy_records_to_table(name, records=values, columns=list(rows[0]))
        await self._repository.unpaused()

    def begin_chores(self) -> None:
        """These follow `Chores`, `Custody`, the retention loop and `UsageSampler`."""
        tasks = self._simulation.tasks
        tasks.keep(self._recorder.run)
        for period_s, chore in (
            (1, self._keep_up),
            (1, lambda: self._repository.overdue(time.time(), 1)),
            (5, self._peers.survey),
            (5, self._repository.unfinished_jobs),
            (10, self._repository.leased),
            (INTERVAL_S, self._sample),
        ):
            tasks.keep(functools.partial(_every, period_s, chore))

    async def create(
        self, owner: str, template: str, options: Options, **_: object
    ) -> SandboxRecord:
        await self._tables.refresh()
        record = _record(owner, template, options)
        await self._recorder.commit(Put(record), events.describe(record, "created"))
        self._recorder.add(record.id, LogEntry(time.time(), "info", "Created, with no VM"))
        self._spawns += 1
        self._simulation.places[record.id] = self
        self._simulation.keep_steady()
        return brief(record)

    async def kill(self, owner: str, sandbox_id: str, by: str = "") -> None:
        await self._tables.refresh()
        if not self._simulation.places.pop(sandbox_id, None):
            raise NotFound(f"sandbox {sandbox_id[:64]!r} does not exist")
        await self.end(sandbox_id, Cause(by=by))

    async def end(self, sandbox_id: str, cause: Cause) -> None:
        event = events.describe(self.held[sandbox_id].record, "killed", cause)
        self._recorder.add(sandbox_id, LogEntry(time.time(), "info", f"Ended: {cause.reason}"))
        await self._recorder.commit(Delete(SandboxRecord, sandbox_id), event)
        self._simulation.tasks.spawn(self._repository.referenced([_CHECKPOINT_ID]))  # `Collector`.

    async def _keep_up(self) -> None:
        await self._tables.refresh()
        count, self._spawns = self._spawns, 0
        if count:
            sql = """INSERT INTO spawns VALUES ($1, $2, $3) ON CONFLICT (template_id)
                DO UPDATE SET number = spawns.number + $2, last_at = $3"""
            await self._database.value(sql, _TEMPLATE_ID, count, time.time())

    async def _sample(self) -> None:
        """Give a share of the sandboxes a minute's samples at once, so that they are due now."""
        self._sampling_round = share = (self._sampling_round + 1) % _SAMPLES_AT_ONCE
        times = [time.time() - ago * INTERVAL_S for ago in range(_SAMPLES_AT_ONCE, 0, -1)]
        sizes = [mib * 2**20 for mib in (480, 90, 60, 10240, 1200)]
        samples = [Sample(each, _SHAPE.vcpus, random.random(), *sizes) for each in times]
        for key in self.held:
            if hash(key) % _SAMPLES_AT_ONCE == share:
                for sample in samples:
                    self._recorder.add(key, sample)

    def _describe(self) -> Report:
        return Report(
            platform="simulated-linux-6.1-cpu-00000000",
            fingerprint=_BUILD_ID,
            load=len(self.held) / _CAPACITY,
            sandboxes=len(self.held),
            free_memory_mib=(_CAPACITY - len(self.held)) * _SHAPE.memory_mib,
            free_disk_mib=2**21,
            templates=self._templates,
            built_ins=[BuiltInStatus(name, "ready", "", 2) for name in ("base", "interpreter")],
        )


def _record(owner: str, template: str, options: Options) -> SandboxRecord:
    now = time.time()
    return SandboxRecord(
        id=new_id("i"),
        owner=owner,
        template_id=_TEMPLATE_ID,
        template_name=template,
        options=options,
        environment=Environment("user", "/home/user", authority=_BUILD_ID),
        shape=_SHAPE,
        disk_mib=10240,
        state=State.RUNNING,
        checkpoint_id=_CHECKPOINT_ID,
        machine_id=new_id(),
        started_at=now,
        deadline=now + options.timeout_s,
        build_id=_BUILD_ID,
        running_since=now,
    )


async def _every(period_s: float, chore: Callable[[], Awaitable[object]]) -> None:
    await asyncio.sleep(random.uniform(0, period_s))  # Real nodes do not start in step.
    while True:
        await chore()
        await asyncio.sleep(period_s)
