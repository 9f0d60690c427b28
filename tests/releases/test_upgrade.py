"""The first release stores one of everything, and today's code opens it all."""

import contextlib
import os
import signal
import sqlite3
from types import SimpleNamespace

import pytest
from e2b import RateLimitException, Sandbox, Secret, Template, wait_for_port

from tests.support import releases
from tests.support.builds import build, start
from tests.support.clients import operate
from tests.support.egress import CANARY, curl, injecting
from tests.support.guest import count, listening, sh, start_counter
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1800)
HTTPD = "/.runtime/bin/busybox httpd -f -p 8000"


def store_one_of_everything(server, home):
    def operator(method, path, **body):
        headers = {"X-API-Key": server.operator_key}
        return server.request(method, f"/operator/{path}", headers=headers, json=body)

    stored = SimpleNamespace(keys=(server.api_key, server.operator_key))
    operator("POST", "teams", name="limited", max_sandboxes=0, max_disk_mib=4096)
    kept, revoked = (operator("POST", "keys", team="limited", label="é").json() for _ in range(2))
    operator("DELETE", f"keys/{revoked['id']}")
    stored.team_key, stored.revoked_key = kept["key"], revoked["key"]

    (home / "note").write_text("old\n")
    template = Template(file_context_path=home).from_base_image().copy("note", "note")
    build(template.set_start_cmd(HTTPD, wait_for_port(8000)), tags=["default", "v1"])
    stored.lost = start()
    os.kill(server.vmm_pids().pop(), signal.SIGKILL)
    eventually(lambda: not server.listed())

    rules = injecting(Secret.fill(Secret.create("key", CANARY)), "api.test")
    stored.paused = start(metadata={"kind": "paused"}, network={"rules": rules}, envs={"A": "b"})
    stored.running = start(idempotency_key="once", network={"allow_public_traffic": False})
    assert sh(stored.paused, "cat /proc/1/comm") == "busybox"  # Today's is systemd.
    stored.pid = start_counter(stored.paused)
    assert count(stored.paused, stored.pid) == 1
    stored.snapshot = stored.paused.create_snapshot("kept").snapshot_id
    stored.paused.pause()
    stored.disk_only = start()
    stored.disk_only.files.write("own", "disk")
    stored.disk_only.pause(mode="filesystem")
    retention = f"/sandboxes/{stored.disk_only.sandbox_id}/paused-retention"
    server.request("PUT", retention, json={"pausedRetentionSeconds": 86400}).raise_for_status()
    return stored


def read_everything(server, stored):
    """Return the answer of every route that shows stored things."""
    job = server.get("/templates/built/builds")[0]["buildID"]
    paths = ["/snapshots", "/secrets", "/templates/built/tags", "/templates/built/builds"]
    paths += [f"/templates/built/builds/{job}/status", "/v2/sandboxes?state=paused"]
    paths += ["/v2/sandboxes?metadata=kind%3Dpaused", "/operator/teams", "/operator/keys"]
    paths += [f"/sandboxes/{each.sandbox_id}" for each in (stored.paused, stored.lost)]
    keys = [server.operator_key if "operator" in path else server.api_key for path in paths]
    return {
        path: server.request("GET", path, headers={"X-API-Key": key}).json()
        for path, key in zip(paths, keys, strict=True)
    }


def without_new_fields(now, then):
    """Return a list of objects with only the fields that the same list had before."""
    return [{name: each[name] for name in old} for each, old in zip(now, then, strict=True)]


def records(server):
    with contextlib.closing(sqlite3.connect(server.data / "sandboxes.db")) as database:
        tables = ("sandboxes", "templates", "secrets", "losses", "jobs", "layers")
        return [database.execute(f"SELECT * FROM {each}").fetchall() for each in tables]


@pytest.fixture(scope="module")
def upgraded(workspace, ca_directory):
    """Yields today's server and what the old one stored, after two killed migrations."""
    old, server = releases.release(releases.FORMAT_1), Server(workspace / "upgrade", ca_directory)
    with contextlib.ExitStack() as stack:
        stack.callback(server.remove)
        server.start("--cache-dir", old / "cache", cwd=old)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("E2B_DOMAIN", server.domain)
        patch.setenv("E2B_API_KEY", server.api_key)
        stored = store_one_of_everything(server, workspace / "upgrade")
        stored.answers = read_everything(server, stored)
        server.stop()
        before = records(server)
        assert all(before) and (server.data / "format").read_text() == "1\n"

        for point in ("migration.moved", "migration.uncommitted"):
            server.arm(point, "kill")
            server.launch()
            assert server.process.wait(120) == -signal.SIGKILL and server.fired(point)
            assert records(server) == before
        server.launch("--cache-dir", old / "cache", cwd=old)
        assert server.process.wait(120) == 1 and "has format '3'" in server.log.read_text()

        yield server.start(), stored
        assert "Traceback" not in server.log.read_text()


def test_every_record_and_key_reads_as_it_did(upgraded):
    server, stored = upgraded
    answers = read_everything(server, stored)
    for path in ("/operator/teams", "/operator/keys"):
        answers[path] = without_new_fields(answers[path], stored.answers[path])
    assert answers == stored.answers and all(stored.answers.values())
    assert server.get(f"/sandboxes/{stored.paused.sandbox_id}/history")["state"] == "paused"
    assert len(server.get("/templates/built/tags/groups")["tags"]) == 2
    assert (server.api_key, server.operator_key) == stored.keys
    assert (
        server.request("GET", "/secrets", headers={"X-API-Key": stored.revoked_key}).status_code
        == 401
    )
    with pytest.raises(RateLimitException, match=r"concurrent sandboxes \(0\)"):
        Sandbox.create(api_key=stored.team_key)
    again = start(idempotency_key="once", network={"allow_public_traffic": False})
    assert again.sandbox_id == stored.running.sandbox_id
    assert again.traffic_access_token == stored.running.traffic_access_token


def test_every_sandbox_snapshot_and_template_runs(upgraded, simulation):
    _, stored = upgraded
    paused, restored = stored.paused.connect(), start(stored.snapshot)
    for each in (stored.running, paused, restored):  # The first still has its old token.
        assert listening(each, 8000) and each.files.read("note") == "old\n"
    assert count(paused, stored.pid) == count(restored, stored.pid) == 2
    assert sh(paused, "echo $A") == "b"
    curl(paused, "https://api.test")
    assert [each.header("x-key") for each in simulation.requests] == [[CANARY]]
    assert stored.disk_only.connect(request_timeout=180).files.read("own") == "disk"
    assert listening(start("built:v1"), 8000)


@pytest.mark.soak
def test_old_sandboxes_fork_and_old_templates_are_built_on_and_shared(upgraded):
    server, stored = upgraded
    assert sh(start("base"), "cat /proc/1/comm") == "systemd"
    [child] = stored.running.fork(timeout=3600)
    assert sh(child, "cat note; printenv SHELL") == "old\n/bin/bash"
    build(Template().from_template("built").run_cmd("echo new >> note"), "derived")
    operate(server, "publish", "built", "shared")
    assert listening(start("shared"), 8000)
    assert start("derived").files.read("note") == "old\nnew\n"
