"""Copies one machine's records, keys and checkpoints into an empty cluster.

Every step can be repeated. Until the last, the directory is still one machine's.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from engine.cluster.connecting import Cluster
from engine.cluster.history import SharedHistory
from engine.cluster.history.importing import discard_copy
from engine.cluster.join_uploads import upload_all
from engine.cluster.node.directory import AUTHORITIES, BUILD_CACHE, KEY_FILES
from engine.cluster.postgres import lock
from engine.cluster.repository import PostgresRepository, failed_job, put_row, row_of
from engine.config import EngineConfig
from engine.errors import HostError
from engine.history.database import HistoryDatabase
from engine.history.recorder import Recorder
from engine.host.volume import Volume
from engine.records import SandboxRecord, State
from engine.store.directory import give_to_node, raise_format
from engine.store.repository import Put
from engine.store.sqlite import SqliteRepository
from engine.store.tables import Tables
from engine.util.failpoints import failpoint
from engine.util.tasks import Tasks
from engine.vm.images.cache import content_key

_BATCH = 100
_COMMIT_S = 120


@contextlib.asynccontextmanager
async def joining(cluster: Cluster, config: EngineConfig) -> AsyncIterator[None]:
    """Copy the engine's data, let the block copy the caller's own, and make the directory a node's.

    The caller holds `claim_directory`.
    """
    home = config.data_dir
    if not all((home / name).exists() for name in ("sandboxes.db", *KEY_FILES)):
        raise HostError(f"no server has run in {home}, so there is nothing to move")
    raise_format(home)
    volume = Volume(home, config.store_size_mib)
    async with contextlib.AsyncExitStack() as stack:
        tables = await Tables.open(home / "sandboxes.db")
        stack.push_async_callback(tables.close)
        if any(each.state is State.RUNNING for each in await tables.repository.unpaused()):
            raise HostError(
                "a crash has left sandboxes unsaved; start the server and stop it again"
            )
        key = (home / "store.key").read_bytes()
        await _reserve(cluster, content_key(key))
        await asyncio.to_thread(volume.attach)
        stack.callback(volume.detach)
        await _copy_keys(cluster, home)
        await upload_all(cluster.archive, tables, volume, key)
        await failpoint("join.uploaded")
        await _copy_history(cluster, tables, config)
        await _copy_records(cluster, tables, home)
        yield
    await failpoint("join.copied")
    give_to_node(home)


async def finish_joining(cluster: Cluster, data_dir: Path) -> None:
    """Let fronts and nodes start. The directory is a node's by now."""
    if await cluster.keyring.get("store.key") != (data_dir / "store.key").read_bytes():
        raise HostError(f"{data_dir} belongs to another cluster than this database does")
    await cluster.database.value("UPDATE versions SET joining = NULL")


async def _reserve(cluster: Cluster, machine: str) -> None:
    async with cluster.database.transaction() as db:
        await lock(db, "joining")
        if await db.fetchval("SELECT joining FROM versions") == machine:
            return
        if await db.fetchval(
            """SELECT joining IS NOT NULL OR EXISTS (TABLE nodes) OR EXISTS (TABLE catalog)
                OR EXISTS (TABLE sandboxes) OR EXISTS (SELECT FROM teams WHERE name <> 'default')
                FROM versions"""
        ):
            raise HostError("the cluster is not empty; join a new database, before any node starts")
        if await db.fetchval("SELECT true FROM fronts WHERE seen_at > now() - interval '15 s'"):
            raise HostError("a front is running, or was a moment ago; stop the fronts first")
        await db.execute("UPDATE versions SET joining = $1", machine)


async def _copy_keys(cluster: Cluster, home: Path) -> None:
    paths = [*(home / name for name in KEY_FILES), *home.glob(f"{AUTHORITIES}/*")]
    for path in (*paths, *home.glob("tls/ca-*.pem")):
        await cluster.keyring.put(str(path.relative_to(home)), path.read_bytes())


async def _copy_history(cluster: Cluster, tables: Tables, config: EngineConfig) -> None:
    path, tasks = config.data_dir / "history.db", Tasks()
    old = await HistoryDatabase.open(path)
    try:  # A crash may have left events on their way into it.
        await Recorder(old, tables.repository, config.history, tasks).flush()
    finally:
        await old.close()
    repository = PostgresRepository(cluster.database)
    history = await SharedHistory.open(cluster.database, repository, config.history, tasks)
    await discard_copy(cluster.database)  # The machine may have run again since an earlier try.
    await history.import_from(path)


async def _copy_records(cluster: Cluster, tables: Tables, home: Path) -> None:
    def sandboxes() -> Iterator[list[SandboxRecord]]:
        records = iter(tables.sandboxes.values())
        while batch := list(itertools.islice(records, _BATCH)):
            yield batch

    repository = PostgresRepository(cluster.database)
    # The machine may have run again since an earlier try.
    await cluster.database.value("DELETE FROM catalog")
    async with cluster.database.connection(_COMMIT_S) as db:
        await db.execute("TRUNCATE sandboxes, jobs, losses, holds, windows, totals")
    for table in (tables.templates, tables.secrets, tables.losses):
        for record in table.rows.values():
            await repository.commit(Put(record))
    for job in tables.jobs.rows.values():
        await repository.commit(Put(job if job.finished else failed_job(job, "the server stopped")))
    for batch in sandboxes():
        async with cluster.database.transaction(_COMMIT_S) as db:
            for sandbox in batch:
                await put_row(db, "sandboxes", row_of(sandbox))
    for stale in home.glob(f"{BUILD_CACHE}*"):
        stale.unlink()
    cache = await SqliteRepository.open(home / BUILD_CACHE)
    try:
        await cache.commit(*map(Put, tables.layers.rows.values()))
    finally:
        await cache.close()
