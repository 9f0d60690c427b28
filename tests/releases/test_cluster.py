"""A cluster of an earlier release goes on under this one. `make soak` upgrades one as it runs."""

import signal
import subprocess
import sys

import pytest
from e2b import Sandbox, Secret

from engine.cluster import ClusterConfig, connect
from engine.cluster.repository import PostgresRepository
from engine.records import SandboxRecord
from tests.support import releases
from tests.support.assets import REPOSITORY
from tests.support.cluster import Cluster
from tests.support.cluster_base import SLOW
from tests.support.cluster_internet import open_to_nodes, sending_secret, sent_secret
from tests.support.marks import Mark
from tests.support.records import sandbox_record

SET_UP = """
import asyncio, sys
from e2b_compat.cluster.shared import migrate_api
from engine import HistoryConfig, Tasks
from engine.cluster import ClusterConfig, connect
from engine.cluster.history import SharedHistory
from engine.cluster.repository import PostgresRepository
from engine.store.repository import Put
from tests.support.records import sandbox_record

async def main(url, name):
    async with connect(ClusterConfig(url, "/unused", b"key"), 1, patient=False) as cluster:
        records = PostgresRepository(cluster.database)
        await migrate_api(cluster.database)
        await SharedHistory.open(cluster.database, records, HistoryConfig(), Tasks())
        await cluster.keyring.put(name, name.encode())
        await records.commit(Put(sandbox_record(name, metadata={"k": "v"})))

asyncio.run(main(*sys.argv[1:]))
"""
SCHEMA = """SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, column_default)
        FROM information_schema.columns WHERE table_schema = 'public'
    UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION SELECT pg_get_constraintdef(oid) FROM pg_constraint
    UNION SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
    UNION SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace"""


def set_up(source, url, name):
    subprocess.run([sys.executable, "-B", "-c", SET_UP, url, name], cwd=source, check=True)


async def test_its_database_keeps_what_it_has_and_becomes_like_a_new_one(postgres, tmp_path):
    upgraded, new = postgres.new_database("upgraded"), postgres.new_database("never_upgraded")
    set_up(releases.check_out(releases.FIRST_CLUSTER, tmp_path), upgraded, "old")
    for url in (upgraded, new):
        set_up(REPOSITORY, url, "new")
    schema = set(postgres.query(SCHEMA, database="upgraded"))
    assert len(schema) > 200 and schema == set(postgres.query(SCHEMA, database="never_upgraded"))
    async with connect(ClusterConfig(upgraded, "/unused", b"key"), 1, patient=False) as cluster:
        assert await cluster.keyring.get("old") == b"old"
        record = await PostgresRepository(cluster.database).get(SandboxRecord, "old")
        assert record == sandbox_record("old", metadata={"k": "v"})


@pytest.fixture
def old_cluster(workspace, ca_directory, simulation, monkeypatch):
    old = releases.release(releases.FIRST_CLUSTER)
    cluster = Cluster(
        workspace / "old", ca_directory, "--cache-dir", old / "cache", network="10.75"
    )
    cluster.source = old
    with cluster, open_to_nodes(simulation):
        yield from cluster.use(monkeypatch)


@pytest.mark.soak
def test_it_is_upgraded_a_process_at_a_time_and_ends_no_sandbox(old_cluster, simulation):
    cluster = old_cluster
    Secret.create("token", "from before")
    moving, staying = (cluster.create_on(name) for name in cluster.nodes)
    paused = cluster.create_on("n1", network=sending_secret("token"))
    marks = {each: Mark(each) for each in (moving, staying, paused)}
    snapshot_mark, snapshot = (
        Mark(source := cluster.create_on("n2")),
        source.create_snapshot(**SLOW),
    )
    source.kill()
    paused.pause()
    vmms = cluster.vmm_pids("n2")

    def replace_front(index):
        assert cluster.stop_front(index, signal.SIGTERM) == 0
        cluster.launch_front(index)
        cluster.fronts()

    def move(name):
        moving.pause()
        cluster.open_only(name)
        marks[moving].check_and_renew(moving.connect(timeout=3600, **SLOW))
        assert cluster.node_of(moving) == name
        marks[staying].check_and_renew(staying)

    cluster.source, cluster.node_flags = REPOSITORY, ()
    cluster.restart_node("n2")
    move("n2")  # From an old node to a new one, through an old front.
    replace_front(0)
    move("n1")  # And back, through a new front.
    cluster.restart_node("n1")
    replace_front(1)
    marks[moving].check_and_renew(moving)
    assert cluster.vmm_pids("n2") == vmms

    cluster.open_only("n2")
    marks[paused].check(paused.connect(**SLOW))
    assert sent_secret(simulation, paused) == "from before"
    snapshot_mark.check(Sandbox.create(snapshot.snapshot_id, **SLOW))
