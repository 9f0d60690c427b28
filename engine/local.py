"""Puts the engine together, and takes it apart."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

from engine.config import EngineConfig
from engine.egress.authority import Authorities
from engine.egress.messages import Plan
from engine.egress.mirrors import load_mirrors
from engine.egress.policy import Policy
from engine.egress.supervisor import Gateway
from engine.egress.vault import Vault
from engine.errors import HostError, explained
from engine.host.volume import Volume
from engine.records import Egress, SandboxRecord
from engine.sandboxes import recovery
from engine.sandboxes.disk_guard import DiskGuard
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.quotas import Quotas
from engine.sandboxes.sandbox import Sandbox
from engine.sandboxes.service import Sandboxes
from engine.sandboxes.transitions import Transitions, VariablesOf
from engine.sandboxes.usage import UsageSampler
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.parts import import_parts
from engine.store.space import Space
from engine.store.tables import Tables
from engine.templates.booting import Booter
from engine.templates.build_vm import BuildVms
from engine.templates.builds.bases import Bases
from engine.templates.builds.cache import BuildCache
from engine.templates.builds.service import Builds
from engine.templates.built_ins import BuiltIns
from engine.templates.catalog import Catalog
from engine.templates.recipes import Recipe
from engine.templates.sharing import Sharing
from engine.util.tasks import Tasks, keep_running
from engine.vm.drivers.selection import Backend
from engine.vm.machines import Machines, gateway_uid, host_name
from engine.vm.pool import Pool

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    sandboxes: Sandboxes
    catalog: Catalog
    built_ins: BuiltIns
    builds: Builds
    quotas: Quotas
    vault: Vault
    _gateway: Gateway
    sharing: Sharing

    def uninspected_names(self, egress: Egress) -> list[str]:
        """The operator's passthrough names that `egress` lets a sandbox use."""
        return Policy(egress, self._gateway.site).passthrough_in_effect()


@contextlib.asynccontextmanager
async def open_engine(
    config: EngineConfig, backend: Backend, recipes: list[Recipe], variables_of: VariablesOf
) -> AsyncIterator[Engine]:
    """Recover what the last server left, and on leaving save what runs.

    The caller holds `claim_directory`. `variables_of` adds to each sandbox's variables.
    """
    async with contextlib.AsyncExitStack() as stack:
        with explained("open the store"):
            volume = Volume(config.data_dir, config.store_size_mib)
            await asyncio.to_thread(volume.attach)
            space = Space(volume, config.store_reserve_mib)
            stack.callback(_detach_if_idle, volume, space)
            tables = await _open_tables(config, volume)
            stack.push_async_callback(tables.close)
            await asyncio.to_thread(space.open)
            store_key = files.read_or_make_key(config.data_dir / "store.key")
            store = CheckpointStore(volume, store_key, space)
            parts = await asyncio.to_thread(import_parts, volume.root, backend.parts)
            authorities = Authorities(config.data_dir / "egress-ca")
            vault_key = files.read_or_make_key(config.data_dir / "secrets.key")
            mirrors = await asyncio.to_thread(load_mirrors, config.data_dir / "mirrors")
            gateway = Gateway(
                config.egress, mirrors, host_name(config.data_dir), gateway_uid(config.data_dir)
            )
            machines = Machines(
                config, store, volume.root / "vms", backend.platform, parts, gateway
            )
            stack.callback(machines.close)
            await stack.enter_async_context(gateway.running())

        def plan_of(record: SandboxRecord) -> Plan:
            egress, authority = record.options.egress, authorities.pem(record.environment.authority)
            return Plan(egress, vault.values_for(record.owner, egress), authority)

        tasks = Tasks()
        vault = Vault(tables.secrets, vault_key, tasks, gateway.update_owner)
        pool = Pool(machines, tasks, config.pool_size)
        collector = _Collector(store, tables, pool, tasks)
        catalog = Catalog(tables, store, tasks, collector.request)
        build_vms = BuildVms(machines, store, authorities, collector.request)
        booter = Booter(catalog, store, build_vms, tasks, config.labels)
        built_ins = BuiltIns(catalog, store, booter, pool, tasks, authorities, config.cache_dir)
        cache = BuildCache(tables.layers, store, volume.root / "uploads", config.build_cache_mib)
        bases = Bases(built_ins, catalog, booter, authorities, config.registry_mirror)
        index = SandboxIndex(map(Sandbox, tables.sandboxes.rows.values()))
        quotas = Quotas(tables, store, index, cache)
        builds = Builds(
            tables.jobs, catalog, build_vms, cache, bases, quotas, volume.root / "logs", tasks
        )
        transitions = Transitions(
            tables, store, machines, pool, index, tasks, variables_of, plan_of, collector.request
        )
        stack.push_async_callback(tasks.drain)
        guard, sampler = DiskGuard(machines, space, quotas, index, tasks), UsageSampler(index.by_id)
        for loop in (machines.watch, sampler.run, guard.run, guard.keep_space_ready):
            stack.callback(asyncio.create_task(keep_running(loop)).cancel)
        stack.push_async_callback(tasks.drain)
        await recovery.recover(transitions, machines, tasks)
        stack.push_async_callback(recovery.suspend_all, transitions)
        stack.push_async_callback(tasks.drain)
        stack.callback(build_vms.close)
        await stack.enter_async_context(pool.running())
        await stack.enter_async_context(built_ins.installing(recipes))
        await stack.enter_async_context(builds.running())
        stack.callback(asyncio.create_task(booter.catch_up(tables.templates.rows)).cancel)
        collector.request()
        yield Engine(
            Sandboxes(tables, store, catalog, built_ins, booter, pool, quotas, transitions, tasks),
            catalog,
            built_ins,
            builds,
            quotas,
            vault,
            gateway,
            Sharing(catalog, build_vms, booter, tasks),
        )


async def _open_tables(config: EngineConfig, volume: Volume) -> Tables:
    path = config.data_dir / "sandboxes.db"
    # Against an empty database, everything in the store would look like garbage.
    if not (path.exists() and path.stat().st_size) and any(volume.root.glob("checkpoints/*")):
        raise HostError(
            f"{path} is missing or empty but the store is not; restore it from a backup"
        )
    return await Tables.open(path)


def _detach_if_idle(volume: Volume, space: Space) -> None:
    if not any(volume.root.glob("vms/*")):
        space.close()
        try:
            volume.detach()
        except HostError as error:
            _log.warning("The store stays mounted: %s", error)


class _Collector:
    """Deletes the checkpoints that nothing refers to, soon after each change."""

    def __init__(self, store: CheckpointStore, tables: Tables, pool: Pool, tasks: Tasks) -> None:
        self._store, self._tables, self._pool, self._tasks = store, tables, pool, tasks
        self._wanted = self._running = False

    def request(self) -> None:
        self._wanted = True
        if not self._running:
            self._running = True
            self._tasks.spawn(self._run())

    async def _run(self) -> None:
        try:
            while self._wanted:
                await asyncio.sleep(0.2)  # Many changes share one pass.
                self._wanted = False
                referenced = self._tables.referenced_checkpoints()
                self._pool.retain(referenced)
                await self._store.collect(referenced)
        finally:
            self._running = False
