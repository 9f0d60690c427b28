"""One machine, with something of everything on it, becomes a cluster's first node."""

import json
import os
import signal
import subprocess
import sys

import pytest
from e2b import RateLimitException, Sandbox, Secret, Template

from engine.host.volume import Volume
from engine.store.checkpoints import CheckpointStore
from tests.support.clients import operate
from tests.support.cluster import Cluster
from tests.support.cluster_base import SLOW
from tests.support.cluster_internet import (
    add_webhook,
    delivered,
    open_to_nodes,
    sending_secret,
    sent_secret,
)
from tests.support.marks import Mark
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
LONG = {"timeout": 3600, **SLOW}


@pytest.fixture
def machine(workspace, ca_directory, monkeypatch):
    server = Server(workspace / "joining", ca_directory)
    # The cluster removes it, and is made before anything can fail.
    with Cluster(workspace / "joined", ca_directory, joining=server, network="10.76") as cluster:
        server.start()
        monkeypatch.setenv("E2B_DOMAIN", server.domain)
        monkeypatch.setenv("E2B_API_KEY", server.api_key)
        yield server, cluster
        print(server.log.read_text(), cluster.logs())
        assert "Traceback" not in server.log.read_text() + cluster.logs()


@pytest.fixture
def internet(simulation):
    with open_to_nodes(simulation):
        yield simulation


def join(server, cluster, status=0):
    command = [sys.executable, "-B", "-m", "e2b_compat", "join", *server.flags, *cluster.flags]
    environment = os.environ | {"SANDBOX_FAILPOINTS": str(server.failpoints)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(result.stderr)
    assert result.returncode == status and "Traceback" not in result.stderr
    return result.stderr


def forget_lineage(server, but):
    """Leave the manifests as releases from before clusters wrote them."""
    volume = Volume(server.data, None)
    volume.attach()
    store = CheckpointStore(volume, (server.data / "store.key").read_bytes())
    for each in store.ids() - but:
        store.set_lineage(each, base=None, template=False)
        manifest = (server.store / "checkpoints" / each / "manifest.json").read_text()
        assert '"base"' not in manifest and '"template"' not in manifest
    volume.detach()


def uploads_mib(cluster, sql, *values):
    """Return the size of each checkpoint whose id the query gives."""
    found = cluster.sql(f"SELECT upload FROM checkpoints WHERE id IN ({sql})", *values)
    objects = cluster.objects().items()
    return [sum(size for key, size in objects if upload in key) / 2**20 for (upload,) in found]


def test_a_machine_joins_with_all_that_it_has(machine, internet):
    server, cluster = machine
    Secret.create("token", "from before")
    hook = add_webhook(server, "created", "killed")
    operate(server, "teams", "create", "red", "--max-sandboxes", "1")
    red, revoked = (
        json.loads(operate(server, "keys", "create", "--team=red", "--json")) for _ in "12"
    )
    template = Template().from_template("base").run_cmd("echo built > ~/made")
    job = Template.build(template, "built", tags=["v1", "v2"], memory_mb=512)
    build_log = f"/templates/{job.template_id}/builds/{job.build_id}/status"
    ended = Sandbox.create(**LONG)
    ended.pause()  # So that its snapshot has neither a source nor a parent to go by.
    marks = {"snapshot": Mark(ended.connect(**LONG))}
    snapshot = ended.create_snapshot(**SLOW)
    ended.kill()
    running = Sandbox.create(network=sending_secret("token"), **LONG)
    paused = Sandbox.create(network=sending_secret("token"), **LONG)
    recent = Sandbox.create("built:v1", **LONG)
    marks |= {each: Mark(each) for each in (running, paused)}
    paused.pause()
    before = server.checkpoints()
    recent.pause()
    with_lineage = {each.name for each in server.checkpoints() - before}
    eventually(lambda: delivered(internet, recent))

    assert "another server (pid" in join(server, cluster, 1)
    server.crash()
    assert "a crash has left sandboxes unsaved" in join(server, cluster, 1)
    server.start()
    server.stop()
    forget_lineage(server, but=with_lineage)
    for point in ("join.uploaded", "join.copied"):
        server.arm(point, "kill")
        join(server, cluster, -signal.SIGKILL)
    cluster.launch_front(0)
    assert cluster.front_processes[0].wait(120) == 1
    eventually(lambda: "half moved into this cluster" in cluster.logs())

    # Until a join has ended, the machine can go on as it was.
    server.start()
    operate(server, "keys", "revoke", revoked["id"])
    marks[running].check_and_renew(running)
    api_key, operator_key, listed = server.api_key, server.operator_key, server.listed()
    paths = ["/secrets", "/snapshots", "/ended-sandboxes", "/events/webhooks", build_log]
    paths += [f"/sandboxes/{paused.sandbox_id}", f"/v2/sandboxes/{ended.sandbox_id}/logs"]
    paths += [f"/events/sandboxes/{ended.sandbox_id}", f"/events/webhooks/{hook}/deliveries"]
    answers = {path: server.request("GET", path).raise_for_status().json() for path in paths}
    server.stop()
    assert "before-join" in join(server, cluster)
    objects = cluster.objects()
    assert "Joined" in join(server, cluster) and cluster.objects() == objects
    assert {each.name for each in server.data.glob("before-join/*.db")} == {
        *("sandboxes.db", "history.db", "api.db", "webhooks.db", "console.db")
    }
    sizes = uploads_mib(cluster, "SELECT checkpoint_id FROM sandboxes")
    named = "SELECT unnest(checkpoints) FROM catalog WHERE kind = 'templates' AND name IS NULL"
    sizes += uploads_mib(cluster, named)
    print(f"Sandboxes and the snapshot: {sizes} MiB, of {sum(objects.values()) / 2**20:.0f}")
    assert len(sizes) == 4 and all(0 < each < 10 for each in sizes)

    cluster.start()
    assert (cluster.api_key, cluster.read_operator_key()) == (api_key, operator_key)
    eventually(lambda: cluster.node_of(running), 240)  # With no request to prompt it.
    assert cluster.listed() == listed
    changed = {
        path: (old, new) for path, old in answers.items() if (new := cluster.get(path)) != old
    }
    assert not changed
    marks[running].check_and_renew(running)  # The SDK's object has the token from before.
    assert sent_secret(internet, running) == "from before"

    cluster.open_only("n2")
    marks[paused].check_and_renew(paused.connect(**LONG))
    assert cluster.node_of(paused) == "n2" and sent_secret(internet, paused) == "from before"
    paused.kill()
    eventually(lambda: delivered(internet, paused) == ["created", "killed"])
    assert delivered(internet, ended) == ["created", "killed"]
    with Sandbox.create(snapshot.snapshot_id, **LONG) as copy:
        marks["snapshot"].check(copy)
    for sandbox in (recent.connect(**LONG), Sandbox.create("built:v2", **LONG)):
        assert sandbox.files.read("made") == "built\n" and sandbox.kill()
    assert cluster.request("GET", "/v2/sandboxes", key=revoked["key"]).status_code == 401
    Sandbox.create(api_key=red["key"], **LONG)
    with pytest.raises(RateLimitException):
        Sandbox.create(api_key=red["key"], **LONG)
    assert cluster.operator("usage", "--team", "default", "--by", "all")[0]["sandbox_hours"] > 0
    cluster.assert_consistent()
