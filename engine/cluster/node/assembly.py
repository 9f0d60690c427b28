"""Puts a node's engine together. Where one machine saves its sandboxes as it stops, a node leaves
them running for its successor."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, cast

from engine.assembly import Assembly
from engine.cluster.archive import SharedStore
from engine.cluster.config import NodeConfig
from engine.cluster.connecting import Cluster
from engine.cluster.history import SharedHistory
from engine.cluster.members import Report
from engine.cluster.node.calls import NodeCalls
from engine.cluster.node.chores import Chores
from engine.cluster.node.custody import Custody
from engine.cluster.node.directory import BUILD_CACHE
from engine.cluster.node.index import SharedIndex
from engine.cluster.node.lease import Lease
from engine.cluster.node.moving import Mover
from engine.cluster.node.peers import Peers, platform_key, shared_fingerprint
from engine.cluster.node.presence import Presence
from engine.cluster.node.quotas import SharedQuotas
from engine.cluster.node.repository import NodeRepository
from engine.cluster.node.tables import SharedTables
from engine.cluster.node.uploads import Uploads
from engine.cluster.postgres import Postgres
from engine.config import EngineConfig
from engine.history.interfaces import Reading, Recording
from engine.host.volume import Volume
from engine.local import LocalEngine
from engine.node_api import NodeApi
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.quotas import Quotas
from engine.sandboxes.sandbox import Sandbox
from engine.sandboxes.transitions import VariablesOf
from engine.store.checkpoints import CheckpointStore
from engine.store.space import Space
from engine.store.sqlite import SqliteRepository
from engine.store.tables import Tables
from engine.templates.builds.cache import BuildCache
from engine.templates.recipes import Recipe
from engine.util.tasks import Tasks
from engine.vm.drivers.selection import Backend
from engine.vm.machines import Machines


class Node(NamedTuple):
    api: NodeApi
    presence: Presence  # It takes no sandboxes until the caller sets `is_ready`.


@contextlib.asynccontextmanager
async def open_node(
    cluster: Cluster,
    node: NodeConfig,
    node_id: str,
    config: EngineConfig,
    backend: Backend,
    recipes: list[Recipe],
    variables_of: VariablesOf,
) -> AsyncIterator[Node]:
    """`node_id` comes from `prepare_directory`."""
    async with _NodeAssembly(cluster, node, node_id, config, backend) as assembly:
        await assembly.join()
        engine = await assembly.open(recipes, variables_of)
        yield Node(assembly.serve(engine), assembly.presence)


class _NodeAssembly(Assembly):
    def __init__(
        self,
        cluster: Cluster,
        node: NodeConfig,
        node_id: str,
        config: EngineConfig,
        backend: Backend,
    ) -> None:
        super().__init__(config, backend)
        self._cluster, self._node, self._node_id = cluster, node, node_id
        self._peers, self._platform = Peers(cluster, node, node_id), platform_key(backend.platform)

    async def join(self) -> None:
        own_pool = await Postgres.open(self._cluster.config.database, 1)
        self.push_async_callback(own_pool.close)
        self._lease = Lease(own_pool, self._node_id, self._node, self._cluster.config.lease_s)
        own_kernel = self.config.kernel is not None
        self._fingerprint = await asyncio.to_thread(shared_fingerprint, self.backend, own_kernel)
        first = Report(platform=self._platform, fingerprint=self._fingerprint)
        self.presence = Presence(self._lease, first)
        await self.presence.join()
        self.push_async_callback(self.presence.leave)
        beating = Tasks()  # It goes on while the engine's work is drained.
        self.push_async_callback(beating.stop_loops)
        beating.keep(self.presence.keep_beating)
        await self._peers.survey()

    def serve(self, engine: LocalEngine) -> NodeApi:
        archive, presence = self._cluster.archive, self.presence
        mover = Mover(
            self.transitions, self._custody, self._store, archive, engine.quotas, self.tasks
        )
        calls = NodeCalls(
            engine,
            self._index,
            self._store,
            mover,
            self._history.recorder,
            lambda: chores.catch_up(),
            presence.takes_new,
            archive if self._node.durable_pauses else None,
        )
        chores = Chores(
            engine,
            self,
            self._tables,
            self._repository,
            presence,
            self._peers,
            self._uploads,
            mover,
            calls,
        )
        for loop in (chores.keep_up, chores.keep_surveying, chores.keep_draining):
            self.callback(self.tasks.keep(loop).cancel)
        return cast(NodeApi, calls)

    async def _open_tables(self, volume: Volume) -> Tables:
        cache = await SqliteRepository.open(self.config.data_dir / BUILD_CACHE)
        self._repository = NodeRepository(self._cluster.database, self._lease, cache)
        self._tables = SharedTables(cache, self._repository, self._lease)
        try:
            # A machine that has joined brought builds along, and their logs are on this disk.
            logged = [each.name for each in volume.root.glob("logs/*")]
            sql = "UPDATE jobs SET node = $1 WHERE node IS NULL AND id = ANY ($2)"
            await self._cluster.database.value(sql, self._node_id, logged)
            await self._tables.load()
        except BaseException:
            await cache.close()
            raise
        return self._tables

    async def _open_history(self, tables: Tables) -> Reading:
        self._history = await SharedHistory.open(
            self._cluster.database, tables.repository, self.config.history, self.tasks
        )
        return self._history

    def _new_store(self, volume: Volume, key: bytes, space: Space) -> CheckpointStore:
        self._store = SharedStore(volume, key, space, self._cluster.archive, self._platform)
        self.push_async_callback(self._close_store)
        # Were the node to die now, that older state must not take the running sandbox's place.
        self._repository.on_doubtful_pause = lambda each: self.tasks.spawn(
            self._store.delete([each])
        )
        return self._store

    async def _close_store(self) -> None:
        await self.tasks.drain()
        await self._store.close()

    async def _open_machines(self, volume: Volume, store: CheckpointStore) -> Machines:
        machines = await super()._open_machines(volume, store)
        machines.fingerprint, self.gateway.closed = self._fingerprint, self._peers.closed
        return machines

    def _new_index(
        self, sandboxes: Iterable[Sandbox], tables: Tables, recorder: Recording
    ) -> SandboxIndex:
        self._index = SharedIndex(
            sandboxes, tables, recorder.add, self._repository, self._lease, self.presence.takes_new
        )
        return self._index

    def _new_quotas(
        self, tables: Tables, store: CheckpointStore, index: SandboxIndex, cache: BuildCache
    ) -> Quotas:
        return SharedQuotas(tables, store, index, cache, self._repository)

    def _after_recovery(self) -> None:
        def in_use() -> set[str]:
            held = {each.record.checkpoint_id for each in self._repository.held.values()}
            parents = [each.parent for each in self.machines.in_use() if each.parent]
            bases = {each.manifest.base or each.id for each in parents}
            return held | bases | self.pool.stocked()

        def on_contact(in_contact: bool) -> None:
            self._index.cut_off = not in_contact

        self.booter.other_platforms = self._peers.fingerprints()
        uploads = self._uploads = Uploads(self._store, self._repository, self.collector, in_use)
        custody = self._custody = Custody(
            self._repository,
            self._index,
            self.transitions,
            self._history.recorder,
            self.tasks,
            uploads.add,
        )
        self.presence.on_contact, self.presence.on_fenced = on_contact, custody.abandon_all
        for loop in (
            *(custody.keep_releasing, custody.keep_comparing),
            *(uploads.keep_uploading, uploads.keep_tidy, uploads.keep_room),
        ):
            self.tasks.keep(loop)
