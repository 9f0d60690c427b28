"""What works on one machine also works through a front."""

import hashlib
import json
import os
import runpy

import pytest
from e2b import (
    CommandExitException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    Secret,
    Template,
)
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

import e2b_compat
from e2b_compat.redteam.internet.sites import ALLOWED, PUBLIC_PROXY, SOCKS_PORT
from tests.support.assets import REPOSITORY
from tests.support.cluster_base import SLOW
from tests.support.cluster_internet import (
    add_webhook,
    delivered,
    open_to_nodes,
    sending_secret,
    sent_secret,
)
from tests.support.egress import curl, root
from tests.support.guest import serve_python, sh
from tests.support.marks import Mark
from tests.support.server import trusting
from tests.support.waiting import eventually

WEBSOCKET_SERVER = runpy.run_path(REPOSITORY / "examples/websocket_server.py")["SERVER"]
# It answers with the request's headers on one line, and then with its body.
ECHO_SERVER = r"""
import json, socket

listener = socket.create_server(("", 8001))
while True:
    with listener.accept()[0] as peer, peer.makefile("rb") as file:
        _, *lines = iter(file.readline, b"\r\n")
        headers = dict(each.decode().lower().strip().split(": ", 1) for each in lines)
        body = file.read(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers and (size := int(file.readline(), 16)):
            body += file.read(size + 2)[:-2]
        ours = b"X-E2b-Compat-Misdirected: 1\r\nX-E2b-Compat-Gap: zz\r\n"
        peer.sendall(b"HTTP/1.0 200 OK\r\n%s\r\n%s\n%s" % (ours, json.dumps(headers).encode(), body))
"""
LARGE = os.urandom(2**20)
WAKING = {"on_timeout": "pause", "auto_resume": True}


@pytest.fixture
def internet(simulation, cluster):
    with open_to_nodes(simulation):
        yield simulation


def echo(cluster, sandbox, content=b"", **options):
    """Return the headers and the body that the guest got."""
    host = f"8001-{sandbox.sandbox_id}"
    reply = cluster.request("POST", "/", host=host, content=content, **options).raise_for_status()
    assert not [name for name in reply.headers if name.startswith("x-e2b-compat")]
    headers, _, body = reply.content.partition(b"\n")
    return json.loads(headers), body


def in_pieces(content):
    return (content[start : start + 100_000] for start in range(0, len(content), 100_000))


def move(cluster, sandbox, name):
    """Resume it on that node through the second front, so that the first does not know."""
    path = f"/sandboxes/{sandbox.sandbox_id}"
    cluster.request("POST", f"{path}/pause", front=1).raise_for_status()
    cluster.open_only(name)
    cluster.request("POST", f"{path}/connect", front=1, json={"timeout": 3600}).raise_for_status()
    assert cluster.node_of(sandbox) == name


def on_both(cluster, **options):
    return [cluster.create_on(name, **options) for name in cluster.nodes]


def new_team(cluster, name):
    cluster.admin("POST", "/teams", json={"name": name}).raise_for_status()
    return cluster.admin("POST", "/keys", json={"team": name}, front=1).json()["key"]


def test_ports_files_and_terminals_are_relayed_and_our_own_headers_are_not(cluster):
    sandbox = cluster.create_on("n1", network={"allow_public_traffic": False})
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    serve_python(sandbox, ECHO_SERVER, 8001)
    serve_python(sandbox, WEBSOCKET_SERVER, 8000)

    for content in (b"", LARGE):
        refused = cluster.request("POST", "/", host=f"8001-{sandbox.sandbox_id}", content=content)
        assert refused.status_code == 403 and "header is missing" in refused.text
    forged = {"X-E2b-Compat-Target": f"49983 {sandbox.sandbox_id}", "X-E2b-Compat-Gap": "zz"}
    for key in (cluster.api_key, new_team(cluster, "just-made")):
        seen, _ = echo(cluster, sandbox, headers=token | forged, key=key, front=0)
        assert not [name for name in seen if name.startswith(("x-", "e2b"))]
    assert seen["host"] == sandbox.get_host(8001)
    assert echo(cluster, sandbox, headers=token, key="its-own")[0]["x-api-key"] == "its-own"
    assert cluster.get("/v2/sandboxes", headers=forged)
    for content in (LARGE, in_pieces(LARGE)):
        seen, body = echo(cluster, sandbox, content, headers=token)
        assert body == LARGE and "expect" not in seen

    url = f"wss://{sandbox.get_host(8000)}/"
    with connect(url, ssl=trusting(), additional_headers=token, proxy=None) as websocket:
        websocket.send(LARGE[:70_000])
        assert [websocket.recv(60), websocket.recv(60)] == ["welcome", LARGE[:70_000]]

    sandbox.files.write("large", LARGE * 4)
    assert sandbox.files.read("large", format="bytes") == LARGE * 4
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=output.append).exit_code == 0 and b"30 100" in b"".join(output)

    endless = sandbox.commands.run("echo first; sleep infinity", background=True)
    assert next(iter(endless))[0] == "first\n"  # Long before the reply ends.
    envd = {"host": f"49983-{sandbox.sandbox_id}", "headers": {"Origin": "https://page.test"}}
    refused = cluster.request("GET", "/envs", **envd)
    assert refused.status_code == 401
    assert refused.headers.get_list("access-control-allow-origin") == ["*"]
    envd["headers"]["X-Access-Token"] = sandbox._envd_access_token
    assert cluster.request("GET", "/unheard-of", **envd).status_code == 404
    eventually(lambda: "GET /unheard-of of envd" in str(cluster.get("/gaps")))


def test_a_sandbox_that_has_moved_gets_its_uploads_and_has_one_history(cluster, internet):
    add_webhook(cluster, "created", "paused", "resumed", "killed")
    key = new_team(cluster, "stranger")
    sandbox = cluster.create_on("n2", metadata={"case": "moved"})
    serve_python(sandbox, ECHO_SERVER, 8001)
    for name, content in (("n1", LARGE), ("n2", in_pieces(LARGE))):
        echo(cluster, sandbox, front=0)
        move(cluster, sandbox, name)
        assert echo(cluster, sandbox, content, front=0)[1] == LARGE
    eventually(sandbox.get_metrics, interval=0.5)
    with pytest.raises(CommandExitException):
        sh(sandbox, "exit 3")
    sandbox.kill()  # At once, while the command's notes are still on their way.

    kinds = ["created", *["paused", "resumed"] * 2, "killed"]
    events = cluster.get(f"/events/sandboxes/{sandbox.sandbox_id}?orderAsc=true")
    assert [each["type"].rpartition(".")[2] for each in events] == kinds
    eventually(lambda: delivered(internet, sandbox) == kinds)
    log = str(cluster.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs"))
    assert "Sandbox created" in log and "exit status 3" in log and "Sandbox ended" in log
    assert Sandbox.get_metrics(sandbox.sandbox_id)
    path = f"/sandboxes/{sandbox.sandbox_id}/history"
    history = cluster.get(path)
    assert (history["endReason"], history["metadata"]) == ("request", {"case": "moved"})
    outcomes = [each["exitCode"] for each in history["processes"]]
    assert outcomes[1] == 0 and outcomes[-1] == 3  # From before and after the moves.
    assert cluster.request("GET", path, key=key).status_code == 404
    assert cluster.get("/ended-sandboxes")[0]["sandboxID"] == sandbox.sandbox_id
    usage = {each["team"]: each for each in cluster.admin("GET", "/usage?by=all").json()}
    assert usage["default"]["sandbox_hours"] > 0


@pytest.mark.long
def test_a_sandboxs_proxy_and_its_pings_follow_it_to_another_node(cluster, internet):
    proxy = {"address": f"{PUBLIC_PROXY}:{SOCKS_PORT}", "username": "me", "password": "word"}
    sandbox = cluster.create_on("n1", network={"egress_proxy": proxy})
    sandbox.pause()
    cluster.open_only("n2")
    sandbox = Sandbox.connect(sandbox.sandbox_id, **SLOW)
    assert cluster.node_of(sandbox) == "n2"
    assert "says hello" in curl(sandbox, f"http://{ALLOWED}")
    assert internet.tunnels == [(ALLOWED, 80)]
    assert "1 received" in root(sandbox, f"ping -n -c1 -W 120 {ALLOWED}")


def test_lists_secrets_metrics_and_timeouts_cover_both_nodes(cluster, internet):
    def scraped():
        bearer = f"Bearer {cluster.admin('GET', '/metrics-key').json()['key']}"
        text = cluster.request("GET", "/metrics", headers={"Authorization": bearer}).text
        return {
            (
                each.name.removeprefix("e2b_compat_"),
                *map(each.labels.get, ("team", "node", "state")),
            ): each.value
            for family in text_string_to_metric_families(text)
            for each in family.samples
        }

    Secret.create("token", "first")
    options = {"network": sending_secret("token"), "metadata": {"job": "a&b"}}
    killed = cluster.create_on("n1", **options)
    paused = cluster.create_on("n2", lifecycle=WAKING, **options)
    both = killed, paused
    pages = Sandbox.list(SandboxQuery(metadata={"job": "a&b"}), limit=1)
    found = [each.sandbox_id for _ in both for each in pages.next_items()]
    assert found == [paused.sandbox_id, killed.sandbox_id] and not pages.has_next
    assert not Sandbox.list(SandboxQuery(metadata={"job": "a"})).next_items()

    assert [sent_secret(internet, each) for each in both] == ["first"] * 2
    Secret.update("token", "second")
    assert [sent_secret(internet, each) for each in both] == ["second"] * 2
    assert Secret.destroy("token")
    for sandbox in both:
        assert sent_secret(internet, sandbox) != "second"
        assert e2b_compat.egress_log(sandbox)[-1].reason == "secret_unusable"

    latest = f"/sandboxes/metrics?sandbox_ids={','.join(found)}"
    eventually(lambda: len(cluster.get(latest)["sandboxes"]) == 2, interval=0.5)
    samples = scraped()
    assert samples["sandboxes", "default", None, "running"] == 2
    assert samples["node_sandboxes", None, "n1", None] == 1
    assert samples["store_free_bytes", None, None, None] > 0

    for sandbox in both:
        sandbox.set_timeout(1)
    eventually(lambda: cluster.listed() == {paused.sandbox_id: "paused"}, interval=0.2)
    assert not killed.is_running()
    with pytest.raises(NotFoundException):
        killed.get_info()
    assert sh(paused, "echo awake", **SLOW) == "awake"


@pytest.mark.long
def test_a_fork_and_a_rollback_to_a_snapshot_from_the_other_node(cluster):
    sandbox = cluster.create_on("n1")
    mark, snapshot = Mark(sandbox), sandbox.create_snapshot(**SLOW)
    sandbox.files.write("mark", "later")
    move(cluster, sandbox, "n2")
    e2b_compat.rollback(sandbox, snapshot)
    [child] = sandbox.fork(timeout=600, **SLOW)
    for each in (sandbox, child):
        mark.check(each)
        assert cluster.node_of(each) == "n2"


@pytest.mark.long
def test_a_template_is_built_tagged_published_and_deleted(cluster, tmp_path):
    def digest_on(name, *arguments, **options):
        with cluster.create_on(name, *arguments, **options) as sandbox:
            return sh(sandbox, "sha256sum < /copied")[:64]

    (tmp_path / "large").write_bytes(LARGE * 3)
    digest, entries = hashlib.sha256(LARGE * 3).hexdigest(), []
    template = Template(file_context_path=tmp_path).from_template("base").copy("large", "/copied")
    template = template.run_cmd("echo said-$((6 * 7))")
    info = Template.build(template, "app:v1", memory_mb=512, on_build_logs=entries.append)
    status = Template.get_build_status(info)
    assert status.status.value == "ready"
    for log in (entries, status.log_entries):
        assert any("said-42" in each.message for each in log)
    assert [each["buildID"] for each in cluster.get("/templates")] == [info.build_id]

    Template.assign_tags("app:v1", ["stable", "default"])
    Template.remove_tags("app", "v1")
    assert {each.tag for each in Template.get_tags("app")} == {"stable", "default"}
    assert [digest_on(name, "app:stable") for name in cluster.nodes] == [digest] * 2
    assert "app" in cluster.cli("templates")
    assert cluster.operator("prune")["build_cache_mib"] > 0

    key = new_team(cluster, "reader")
    assert not Template.exists("app", api_key=key)
    cluster.cli("publish", "app", "for-all")
    try:
        assert Template.delete("app") and not Template.exists("app")
        assert [digest_on(name, "for-all", api_key=key) for name in cluster.nodes] == [digest] * 2
    finally:
        cluster.cli("unpublish", "for-all")
    assert not Template.exists("for-all", api_key=key)

    failing = Template().from_template("base").run_cmd("exit 7")
    info = Template.build_in_background(failing, "failing", memory_mb=512)
    eventually(lambda: Template.get_build_status(info).status.value == "error", 300, 0.5)
    assert "7" in Template.get_build_status(info).reason.message


@pytest.mark.long
def test_the_operator_s_commands_cover_both_nodes(cluster):
    def listed(*flags):
        found = cluster.operator("sandboxes", "list", "--team", "red", *flags)
        return {each["sandboxID"]: each.get("endReason") or each["state"] for each in found}

    cluster.cli("teams", "create", "red")
    key = cluster.operator("keys", "create", "--team", "red")
    theirs = {"api_key": key["key"]}
    first, second = (each.sandbox_id for each in on_both(cluster, **theirs))
    snapshot = Sandbox.create_snapshot(second, **theirs, **SLOW)
    Secret.create("token", "theirs", **theirs)
    assert listed() == {first: "running", second: "running"}
    assert cluster.operator("sandboxes", "inspect", first)["team"] == "red"
    assert cluster.operator("egress", first) == []
    assert [each["snapshotID"] for each in cluster.operator("snapshots")] == [snapshot.snapshot_id]
    disk = cluster.operator("disk")
    assert disk["free_mib"] > 0 and "red" in str(disk["teams"])
    assert [each["id"] for each in cluster.operator("keys", "list", "--team=red")] == [key["id"]]

    cluster.cli("teams", "suspend", "red")
    assert listed() == {first: "paused", second: "paused"}
    assert cluster.request("GET", "/v2/sandboxes", key=key["key"]).status_code == 403
    cluster.cli("teams", "unsuspend", "red")
    Sandbox.connect(first, **theirs, **SLOW)
    assert cluster.operator("prune", "--paused-days", "0")["sandboxes"] == [second]
    cluster.cli("sandboxes", "kill", first)
    assert listed("--ended") == {first: "admin", second: "admin"}

    on_both(cluster, **theirs)[0].pause()
    assert "--force" in cluster.admin("DELETE", "/teams/red").text
    cluster.cli("teams", "delete", "red", "--force")
    assert cluster.request("GET", "/v2/sandboxes", key=key["key"]).status_code == 401
    assert not any(map(cluster.vmm_pids, cluster.nodes))
    successor = new_team(cluster, "red")
    for path in ("/v2/sandboxes", "/ended-sandboxes", "/snapshots", "/secrets"):
        assert cluster.get(path, key=successor) == []

    for command, state in (("uncordon", "open"), ("cordon", "cordoned")):
        assert [each["state"] for each in cluster.operator("nodes", command, "n1")] == [state]
    nodes = {each["name"]: each["state"] for each in cluster.operator("nodes", "list")}
    assert nodes == {"n1": "cordoned", "n2": "open"}
    unknown = cluster.admin("PATCH", "/nodes/n3", json={"wish": "open"})
    assert unknown.status_code == 404 and "there is no node 'n3'" in unknown.text
    assert "drain it and stop it first" in cluster.admin("DELETE", "/nodes/n1").text
