import json
import re
import time

import httpx
import pytest
from e2b import BuildException, RateLimitException, Sandbox, SandboxException, Secret, Template

from e2b_compat.control.routes import OPERATOR_ROUTES, TEAM_ROUTES
from tests.support.builds import build
from tests.support.clients import operate
from tests.support.egress import CANARY, curl, injecting
from tests.support.guest import sh
from tests.support.server import trusting
from tests.support.waiting import eventually

LABEL = "a" * 64


def test_no_route_shows_or_touches_another_teams_things(server, internet, sandbox, team):
    theirs = {"X-API-Key": team[1]}
    build(Template().from_base_image(), "built")
    snapshot = sandbox.create_snapshot().snapshot_id
    secret = Secret.create("key", CANARY)
    waiting = server.request("POST", "/v3/templates", json={"name": "built:next"}).json()
    template = waiting["templateID"]
    url = server.request("GET", f"/templates/{template}/files/{LABEL}").json()["url"]
    httpx.put(url, content=b"private", verify=trusting(), trust_env=False).raise_for_status()
    ids = {"sandbox": sandbox.sandbox_id, "template": template, "secret": secret.secret_id}
    hook = {"name": "n", "url": "https://a.test", "events": ["sandbox.lifecycle.killed"]}
    hook |= {"signatureSecret": "s", "enabled": False}
    webhook = server.request("POST", "/events/webhooks", json=hook).json()
    ended = Sandbox.create()
    ended.kill()
    ids |= {"build": waiting["buildID"], "webhook": webhook["id"], "team": webhook["teamId"]}
    ids |= {"ended": ended.sandbox_id}
    bodies = {
        "sandboxes": {"templateID": template},
        "timeout": {"timeout": 3600},
        "fork": {"timeout": 600},
        "paused-retention": {"pausedRetentionSeconds": None},
        "rollback": {"snapshotID": snapshot},
        "tags": {"target": "default/built", "name": template, "tags": ["more"]},
        "templates": {"name": "default/built:more"},
        "{build}": {"fromTemplate": "absent"},
        "secrets": {"name": "another", "value": "x"},
        "{secret}": {"value": "x"},
        "webhooks": hook,
    }

    def send(method, route, headers=None, **others):
        unknown = dict.fromkeys(("rest", "key", "node"), "s")
        path = route.format_map(ids | {"label": LABEL, "tag": "default"} | unknown | others)
        query = {
            "sandbox_ids": sandbox.sandbox_id,
            "tag": "default",
            "metric": "sandbox_start_rate",
        }
        body = bodies.get(route.rpartition("/")[2], {})
        return server.request(method, path, json=body, params=query, headers=headers)

    routes = [
        (each, path.replace(":path", "")) for all, path, _ in TEAM_ROUTES for each in all.split()
    ]
    # First, since it repeats the names of the missing templates that the team has asked for.
    routes.sort(key=lambda each: each[1] != "/gaps")
    for method, route in routes:
        response = send(method, route, theirs)
        if "{" in route or response.status_code >= 300:
            assert response.status_code in (400, 404), (method, route)
        else:
            assert not re.search("|".join([*ids.values(), snapshot[:20]]), response.text), route
        if method == "GET" and "{sandbox}" in route:
            assert send(method, route, theirs, sandbox=ended.sandbox_id).status_code == 404, route
    for method, route, _ in OPERATOR_ROUTES:
        path = route.format(team=team[0], key="0", name="built")
        assert server.request(method, path, headers=theirs).status_code == 401

    own = Sandbox.create(
        api_key=team[1], network={"rules": injecting(Secret.fill(secret), "a.test")}
    )
    curl(own, "https://a.test/")
    assert CANARY not in str(internet.requests) and "secret" in str(
        server.request("GET", f"/sandboxes/{own.sandbox_id}/egress", headers=theirs).json()
    )
    rollback = f"/sandboxes/{own.sandbox_id}/rollback"
    assert (
        server.request("POST", rollback, json=bodies["rollback"], headers=theirs).status_code == 404
    )
    for name in ("built", "default/built", snapshot):
        with pytest.raises(SandboxException, match="not found"):
            Sandbox.create(name, api_key=team[1])
    with pytest.raises(BuildException, match="not found"):
        Template.build(Template().from_template(template), "derived", api_key=team[1])
    server.request("POST", "/v3/templates", json={"name": "built"}, headers=theirs)
    assert not server.request("GET", f"/templates/built/files/{LABEL}", headers=theirs).json()[
        "present"
    ]
    server.request("DELETE", "/templates/built", headers=theirs)

    # The control: for their owner the same requests work, in an order that suits them.
    last = ["/sandboxes/{sandbox}/pause", "/sandboxes/{sandbox}/resume"]
    routes.sort(key=lambda each: (each[0] == "DELETE", each[1] in last and last.index(each[1]) + 1))
    for method, route in routes:
        if (method, route) == ("DELETE", "/templates/{template}"):
            for each in server.listed():
                Sandbox.kill(each)
        response = send(method, route)
        assert response.status_code < 300 or "is not supported" in response.text, response.text
    for each in server.get("/events/webhooks"):
        server.request("DELETE", f"/events/webhooks/{each['id']}")


def test_a_team_is_refused_at_its_limits_on_sandboxes_and_disk(server, team):
    name, key = team

    def disk():
        return next(
            each
            for each in json.loads(operate(server, "disk", "--json"))["teams"]
            if each["team"] == name
        )

    operate(server, "teams", "set", name, "--max-sandboxes", "1", "--max-disk-mib", "100")
    server.restart()
    first = Sandbox.create(api_key=key, timeout=3600)
    with pytest.raises(RateLimitException, match="this team has its maximum number"):
        Sandbox.create(api_key=key, retries=0)
    assert isinstance(first.fork()[0], Exception)
    Sandbox.create()  # Another team's.

    assert disk()["running_mib"] < 20
    operate(server, "teams", "set", name, "--max-disk-mib", "none")  # Or the writer would stall.
    sh(first, "yes | head -c 110M > large; sync")
    assert 110 <= disk()["running_mib"] < 150
    operate(server, "teams", "set", name, "--max-disk-mib", "100")
    with pytest.raises(RateLimitException, match="its limit is 100 MiB"):
        first.create_snapshot(retries=0)
    operate(server, "teams", "set", name, "--max-disk-mib", "none")
    assert first.pause(mode="filesystem")
    operate(server, "teams", "set", name, "--max-disk-mib", "100")
    assert 110 <= disk()["saved_mib"] < 150 and disk()["running_mib"] == 0
    with pytest.raises(RateLimitException, match="its limit is 100 MiB"):
        Sandbox.create(api_key=key, retries=0)
    operate(server, "teams", "set", name, "--max-disk-mib", "none")
    Sandbox.create(api_key=key)
    with pytest.raises(RateLimitException, match="this team has its maximum number"):
        first.connect(retries=0)
    assert f"{name} 1 -" in " ".join(operate(server, "teams", "list").split())


def test_a_team_is_held_to_its_memory_vcpus_and_longest_timeout(server, team):
    name, key = team
    operate(server, "teams", "set", name, "--max-memory-mib=1000", "--max-timeout-s=600")
    with pytest.raises(
        SandboxException, match="a timeout of 601 s is over this team's limit of 600"
    ):
        Sandbox.create(api_key=key, timeout=601)
    first = Sandbox.create(api_key=key)
    with pytest.raises(RateLimitException, match="have 512 MiB of memory, and 512 more"):
        Sandbox.create(api_key=key, retries=0)
    first.set_timeout(3600)
    assert 500 < first.get_info().end_at.timestamp() - time.time() <= 600

    operate(server, "teams", "set", name, "--max-memory-mib=none", "--max-vcpus=4")
    children = first.fork(count=2, timeout=600)  # They start at once, and only one fits.
    [refusal] = [each for each in children if isinstance(each, Exception)]
    assert "have 4 vCPUs, and 2 more would be over its limit of 4" in str(refusal)


def test_a_suspended_team_loses_nothing_and_a_deleted_one_leaves_only_its_usage(server, team):
    name, key = team
    stored = server.checkpoints()
    sandbox = Sandbox.create(api_key=key, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "text")
    sandbox.create_snapshot("saved")
    Secret.create("key", CANARY, api_key=key)
    theirs = {"X-API-Key": key}
    waiting = server.request("POST", "/v3/templates", json={"name": "built"}, headers=theirs).json()
    url = server.request("GET", f"/templates/built/files/{LABEL}", headers=theirs).json()["url"]
    httpx.put(url, content=b"private", verify=trusting(), trust_env=False).raise_for_status()

    operate(server, "teams", "suspend", name)
    assert not server.vms()
    for refused in (lambda: Sandbox.create(api_key=key), lambda: sandbox.files.read("kept")):
        with pytest.raises(SandboxException, match="this team is suspended"):
            refused()
    assert httpx.put(url, content=b"", verify=trusting(), trust_env=False).status_code == 403
    assert "its team was suspended" in operate(server, "sandboxes", "inspect", sandbox.sandbox_id)
    operate(server, "teams", "unsuspend", name)
    assert sandbox.files.read("kept") == "text"

    assert "has sandboxes, snapshots, secrets" in operate(server, "teams", "delete", name, status=1)
    operate(server, "teams", "delete", name, "--force")
    assert not server.vms() and not list(server.store.glob(f"uploads/{name}.*"))
    assert not (server.store / "logs" / waiting["buildID"]).exists()
    eventually(lambda: server.checkpoints() <= stored)
    assert json.loads(operate(server, "usage", "--team", name, "--json"))[0]["sandbox_hours"] > 0

    operate(server, "teams", "create", name)
    assert server.request("GET", "/secrets", headers=theirs).status_code == 401
    fresh = {"X-API-Key": operate(server, "keys", "create", "--team", name).strip()}
    for path in (
        "/v2/sandboxes",
        "/ended-sandboxes",
        "/events/sandboxes",
        "/snapshots",
        "/secrets",
    ):
        assert server.request("GET", path, headers=fresh).json() == [], path


def test_keys_are_made_listed_and_revoked(server, team):
    def status(key):
        return server.request("GET", "/sandboxes", headers={"X-API-Key": key}).status_code

    made = json.loads(operate(server, "keys", "create", "--label", "it's\x1b[2J", "--json"))
    listed = operate(server, "keys", "list")
    assert made["id"] in listed and "it's\\x1b[2J" in listed and made["key"] not in listed
    assert status(made["key"]) == 200
    operate(server, "keys", "revoke", made["id"])
    assert (status(made["key"]), status(team[1])) == (401, 200)

    [own] = json.loads(operate(server, "keys", "list", "--team", team[0], "--json"))
    assert own["team"] == team[0] and own["last_used"] > own["created"] and own["expires"] is None
    brief, lasting = (
        operate(server, "keys", "create", "--expires", when).strip()
        for when in ("3s", "2999-01-01")
    )
    eventually(lambda: status(brief) == 401, interval=0.2)
    assert "has expired" in server.request("GET", "/sandboxes", headers={"X-API-Key": brief}).text
    assert status(lasting) == 200 and "2999-01-01 00:00Z" in operate(server, "keys", "list")
    before = operate(server, "keys", "list", "--team", team[0], "--json")
    server.restart()
    assert operate(server, "keys", "list", "--team", team[0], "--json") == before
    assert (status(brief), status(lasting)) == (401, 200)

    printed, keys = server.api_key, json.loads(operate(server, "keys", "list", "--json"))
    operate(server, "keys", "revoke", next(each["id"] for each in keys if "env" in each["label"]))
    assert (status(printed), status(server.api_key)) == (401, 200)

    for arguments, cause in (
        (("keys", "revoke", made["id"]), "no key has that id"),
        (("keys", "create", "--team", "absent"), "there is no team 'absent'"),
        (("keys", "list", "--team", "absent"), "there is no team 'absent'"),
        (("keys", "create", "--expires", "2001-01-01"), "must be in the future"),
        (("keys", "create", "--expires", "soon"), "expires must be an RFC 3339 time"),
        (("teams", "delete", "default"), "cannot be deleted"),
        (("teams", "create", team[0]), "exists"),
        (("teams", "create", "Bad Name"), "invalid team name"),
    ):
        assert cause in operate(server, *arguments, status=1)


def test_a_client_that_logs_in_as_at_e2b_is_told_what_is_refused(server):
    for path, header, feature in (
        ("/teams", "Authorization", "Logging in as a user is not supported"),
        ("/api-keys", "Authorization", "Managing keys without the operator is not supported"),
        ("/nodes", "X-Admin-Token", "E2B's administration API is not supported"),
        ("/v2/sandboxes", "Authorization", "missing or invalid API key"),
    ):
        assert feature in server.request("GET", path, headers={header: "Bearer sk_e2b_0"}).text
