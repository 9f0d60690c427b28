"""The databases of format 2 open whole. `make soak` also upgrades a server with live sandboxes."""

import subprocess
import sys

import pytest
from e2b import Sandbox

from e2b_compat.services.bundle import MIGRATIONS
from e2b_compat.services.credentials import Credentials
from e2b_compat.services.teams import Teams
from engine import Database, Limits, SandboxQuery
from engine.store.tables import Tables
from tests.support import releases
from tests.support.guest import count, sh, start_counter
from tests.support.records import sandbox_record, template_record
from tests.support.server import Server

STORE = """
import asyncio, pathlib
from e2b_compat.services.bundle import MIGRATIONS
from e2b_compat.services.credentials import Credentials
from e2b_compat.services.teams import Teams
from engine import Database, Limits
from engine.store.tables import Tables
from tests.support.records import sandbox_record, template_record

async def main():
    tables = await Tables.open(pathlib.Path("sandboxes.db"))
    await tables.sandboxes.put(sandbox_record("s", metadata={"k": "v"}))
    await tables.templates.put(template_record("t", "a", "one", "two"))
    await tables.close()
    database = await Database.open(pathlib.Path("api.db"), MIGRATIONS)
    await Teams(database, {}).create("a", Limits(1, 2))
    print(len(MIGRATIONS), await Credentials(database, b"key").new_api_key("a", "label"))
    await database.close()

asyncio.run(main())
"""


async def test_records_teams_and_keys_are_migrated(tmp_path):
    releases.check_out(releases.FORMAT_2, tmp_path)
    schema, key = subprocess.check_output(
        [sys.executable, "-c", STORE], cwd=tmp_path, text=True
    ).split()
    assert schema == "2"
    tables, database = (
        await Tables.open(tmp_path / "sandboxes.db"),
        await Database.open(tmp_path / "api.db", MIGRATIONS),
    )
    try:
        found = await tables.repository.page("a", SandboxQuery(metadata={"k": "v"}), None, 9)
        assert found == [sandbox_record("s", metadata={"k": "v"})]
        assert tables.templates.rows == {"t": template_record("t", "a", "one", "two")}
        teams, credentials = Teams(database, {}), Credentials(database, b"key")
        await teams.load()
        await credentials.load()
        assert teams.limits == {"default": Limits(), "a": Limits(1, 2)}
        assert credentials.team_of(key) == "a" and credentials.find(key).label == "label"
    finally:
        await tables.close()
        await database.close()


@pytest.mark.soak
def test_sandboxes_that_were_running_or_paused_go_on_and_get_a_history(
    workspace, ca_directory, monkeypatch
):
    old, server = releases.release(releases.FORMAT_2), Server(workspace / "format-2", ca_directory)
    try:
        server.start("--cache-dir", old / "cache", cwd=old)
        monkeypatch.setenv("E2B_DOMAIN", server.domain)
        monkeypatch.setenv("E2B_API_KEY", server.api_key)
        running, paused = Sandbox.create(timeout=3600), Sandbox.create()
        pid = start_counter(paused)
        paused.pause()
        server.crash()
        assert (server.data / "format").read_text() == "2\n"

        server.start()
        assert count(paused.connect(), pid) == 1
        for sandbox, events in ((running, ["killed"]), (paused, ["resumed", "killed"])):
            assert sh(sandbox, "echo on") == "on"
            sandbox.kill()
            history = server.get(f"/sandboxes/{sandbox.sandbox_id}/history")
            assert [each["event"] for each in history["events"]] == events
            assert history["processes"][0]["exitCode"] == 0 and history["createdAt"] is None
        assert server.get("/teams/default/metrics/max?metric=concurrent_sandboxes")["value"] == 2
        assert "Traceback" not in server.log.read_text()
    finally:
        server.remove()
