import pytest

from engine.errors import HostError
from engine.store.database import Database

FIRST, SECOND = "CREATE TABLE t (a PRIMARY KEY)", "ALTER TABLE t ADD b DEFAULT 2"


async def test_migrations_run_once_and_a_newer_schema_is_refused(tmp_path):
    database = await Database.open(tmp_path / "db", [FIRST])
    await database.write(("INSERT INTO t VALUES (1)", ()))
    await database.close()
    database = await Database.open(tmp_path / "db", [FIRST, SECOND])
    assert await database.read("SELECT * FROM t") == [(1, 2)]
    await database.close()
    with pytest.raises(HostError, match="upgrade the server"):
        await Database.open(tmp_path / "db", [FIRST])


async def test_a_failed_transaction_changes_nothing(tmp_path):
    database = await Database.open(tmp_path / "db", [FIRST])
    with pytest.raises(HostError, match="UNIQUE"):
        await database.write(*[("INSERT INTO t VALUES (1)", ())] * 2)
    assert await database.read("SELECT * FROM t") == []
    await database.close()
