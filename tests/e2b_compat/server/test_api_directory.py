import contextlib
import shutil
import sqlite3

import pytest

import engine
from e2b_compat.server.api_directory import prepare
from e2b_compat.settings import UsageError

UID = 12345


@pytest.fixture
def crashed(tmp_path):
    """A data directory of format 1, in which the only copy of a row is in SQLite's log."""
    live = tmp_path / "live"
    live.mkdir()
    (live / "format").write_text("1\n")
    (live / "token.key").write_text("key")
    with contextlib.closing(sqlite3.connect(live / "api.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t AS SELECT 'kept'")
        return shutil.copytree(live, tmp_path / "data")


@pytest.mark.parametrize("moves", range(1, 5))
async def test_a_move_that_is_interrupted_after_any_file_loses_nothing(crashed, moves, monkeypatch):
    async def interrupt(_name):
        if not next(left):
            raise InterruptedError

    left = reversed(range(moves))
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(engine, "failpoint", interrupt)
        await prepare(crashed, UID)
    assert (crashed / "format").read_text() == "3\n"
    await prepare(crashed, UID)
    assert {each.name for each in crashed.iterdir()} == {"api", "format"}
    assert {each.stat().st_uid for each in crashed.glob("api/**/*")} == {UID}
    assert (crashed / "api/token.key").read_text() == "key"
    with contextlib.closing(sqlite3.connect(crashed / "api/api.db")) as database:
        assert database.execute("SELECT * FROM t").fetchall() == [("kept",)]


async def test_an_old_backup_over_newer_data_is_refused_and_both_are_kept(crashed):
    await prepare(crashed, UID)
    (crashed / "token.key").write_text("older")
    with pytest.raises(UsageError, match=r"token\.key is both in"):
        await prepare(crashed, UID)
    assert [(crashed / each).read_text() for each in ("token.key", "api/token.key")] == [
        "older",
        "key",
    ]


async def test_a_link_that_the_api_process_left_gives_it_nothing(crashed):
    await prepare(crashed, UID)
    (crashed / "secrets.key").touch()
    (crashed / "api/planted").symlink_to("../secrets.key")
    await prepare(crashed, UID)
    assert (crashed / "secrets.key").stat().st_uid == 0
