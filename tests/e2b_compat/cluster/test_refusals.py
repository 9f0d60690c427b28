"""Commands that would mix up one machine's data and a cluster's say why they will not run."""

import secrets

import asyncpg
import pytest

from engine.records import State
from engine.store.directory import claim_directory, give_to_node, is_of_node, raise_format
from engine.store.files import read_or_make_key
from engine.store.tables import Tables
from tests.support.assets import CACHE
from tests.support.clients import clean_environment, cli
from tests.support.records import sandbox_record


class Place:
    """A data directory, and the settings of a cluster that nothing has used yet."""

    def __init__(self, home, postgres):
        self.data, self.key, self.database = home / "data", home / "key", postgres.new_database()
        self.store = home / "objects"
        self.key.write_text(secrets.token_hex(32))
        for each in (self.data, self.store):
            each.mkdir()

    def refusal(self, command, *flags):
        usual = ["--data-dir", self.data, "--cache-dir", CACHE, "--vmm", "qemu"]
        result = cli(command, *usual, *flags, env=clean_environment())
        assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
        return result.stderr.splitlines()[-1]

    def in_cluster(self, command, *flags):
        shared = ["--database", self.database, "--object-store", self.store]
        return self.refusal(command, *shared, "--cluster-key", self.key, *flags)

    async def leave_machine(self, *sandboxes):
        raise_format(self.data)
        for name in ("store.key", "secrets.key"):
            read_or_make_key(self.data / name)
        tables = await Tables.open(self.data / "sandboxes.db")
        await tables.sandboxes.put(*sandboxes)
        await tables.close()

    async def sql(self, query):
        connection = await asyncpg.connect(self.database)
        await connection.execute(query)
        await connection.close()


@pytest.fixture
def place(tmp_path, postgres):
    return Place(tmp_path, postgres)


def test_missing_settings_and_a_wrong_key_are_named(place):
    for command in ("join", "front", "node"):
        said = place.refusal(command, "--object-store", place.store)
        assert "a cluster needs --database, --cluster-key" in said
    assert "no server has run in" in place.in_cluster("join")
    place.key.write_text(secrets.token_hex(32))
    assert "the cluster key is not the one" in place.in_cluster("join")
    assert "the cluster key is not the one" in place.in_cluster("front")
    place.key.write_text("short")
    assert "at least 32 random characters" in place.in_cluster("join")


async def test_only_a_stopped_machine_joins_and_only_an_empty_cluster(place):
    await place.leave_machine(sandbox_record("a", state=State.RUNNING))
    with claim_directory(place.data):
        assert "another server (pid" in place.in_cluster("join")
    assert "start the server and stop it again" in place.in_cluster("join")
    await place.leave_machine(sandbox_record("a", state=State.PAUSED))
    await place.sql("INSERT INTO fronts VALUES ('127.0.0.1', 1, now() + interval '1 h')")
    assert "stop the fronts first" in place.in_cluster("join")
    await place.sql("INSERT INTO teams (name, created_at) VALUES ('red', 0)")
    assert "the cluster is not empty" in place.in_cluster("join")
    assert not is_of_node(place.data)


async def test_a_directory_serves_only_in_its_own_role_and_cluster(place):
    await place.leave_machine()
    assert "move that into the cluster with `e2b-compat join`" in place.in_cluster("node")
    assert "run `e2b-compat node` or `e2b-compat front`" in place.in_cluster("serve")
    give_to_node(place.data)
    assert "belongs to a cluster's node; run `e2b-compat node`" in place.refusal("serve")
    for command in ("node", "join"):
        assert "belongs to another cluster" in place.in_cluster(command)
