import asyncio
import socket

import pytest

from engine.cluster import Keyring, Postgres
from engine.errors import HostError, Unavailable


@pytest.fixture
async def database(postgres):
    opened = await Postgres.open(postgres.new_database())
    yield opened
    await opened.close()


async def test_processes_that_start_together_migrate_once_and_accept_a_newer_schema(database):
    scripts = ["CREATE TABLE t (n int)", "INSERT INTO t VALUES (1)"]
    await asyncio.gather(*(database.migrate("part", scripts) for _ in range(4)))
    await database.migrate("part", scripts[:1])
    assert await database.value("SELECT count(*) FROM t") == 1


async def test_a_failed_transaction_changes_nothing(database):
    await database.migrate("part", ["CREATE TABLE t (n int NOT NULL)"])
    with pytest.raises(HostError, match="not-null"):
        async with database.transaction() as connection:
            await connection.execute("INSERT INTO t VALUES (1)")
            await connection.execute("INSERT INTO t VALUES (NULL)")
    assert await database.rows("SELECT * FROM t") == []


async def test_an_outage_is_named_and_ends_without_reopening(database, postgres):
    assert await database.value("SELECT 1") == 1
    postgres.crash()
    try:
        with pytest.raises(Unavailable, match="database is unavailable"):
            await database.value("SELECT 1")
    finally:
        postgres.start()
    assert await database.value("SELECT 1") == 1


async def test_a_server_that_never_answers_is_given_up(database):
    with pytest.raises(Unavailable, match="no answer"):
        async with database.transaction(0.2) as connection:
            await connection.execute("SELECT pg_sleep(600)")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        other = await Postgres.open(f"postgresql://a@127.0.0.1:{silent.getsockname()[1]}/b")
        with pytest.raises(Unavailable, match="no answer"):
            async with other.connection(0.2):
                pass
        await other.close()


async def test_everyone_gets_the_first_key_that_was_made_but_only_with_the_clusters_key(database):
    keyring = await Keyring.open(database, b"right")
    assert len(set(await asyncio.gather(*(keyring.get("a/key") for _ in range(4))))) == 1
    await keyring.put("a/key", b"plain to see")
    assert await keyring.starting_with("a/") == {"a/key": b"plain to see"}
    assert b"plain" not in await database.value("SELECT sealed FROM keys WHERE name = 'a/key'")
    with pytest.raises(HostError, match="not the one"):
        await Keyring.open(database, b"wrong")
