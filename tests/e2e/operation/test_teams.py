import json
import re
import secrets

import httpx
import pytest
from e2b import BuildException, RateLimitException, Sandbox, SandboxException, Secret, Template

from e2b_compat.control.routes import OPERATOR_ROUTES, TEAM_ROUTES
from tests.support.builds import build
from tests.support.clients import operate
from tests.support.egress import CANARY, curl, injecting
from tests.support.guest import sh
from tests.support.server import trusting

LABEL = "a" * 64


@pytest.fixture
def team(server):
    """Creates a team, and yields its name and API key."""
    name = f"team-{secrets.token_hex(3)}"
    operate(server, "teams", "create", name)
    yield name, operate(server, "keys", "create", "--team", name).strip()
    for each in json.loads(operate(server, "sandboxes", "list", "--team", name, "--json")):
        operate(server, "sandboxes", "kill", each["sandboxID"])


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
    ids |= {"build": waiting["buildID"]}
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
    }

    def send(method, route, headers=None):
        path = route.format_map(ids | {"label": LABEL, "tag": "default", "rest": "s"})
        query = {"sandbox_ids": sandbox.sandbox_id, "tag": "default"}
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


def test_keys_are_made_listed_and_revoked(server, team):
    def status(key):
        return server.request("GET", "/sandboxes", headers={"X-API-Key": key}).status_code

    made = json.loads(operate(server, "keys", "create", "--label", "it's\x1b[2J", "--json"))
    listed = operate(server, "keys", "list")
    assert made["id"] in listed and "it's\\x1b[2J" in listed and made["key"] not in listed
    assert status(made["key"]) == 200
    operate(server, "keys", "revoke", made["id"])
    assert (status(made["key"]), status(team[1])) == (401, 200)

    printed, keys = server.api_key, json.loads(operate(server, "keys", "list", "--json"))
    operate(server, "keys", "revoke", next(each["id"] for each in keys if "env" in each["label"]))
    assert (status(printed), status(server.api_key)) == (401, 200)

    for arguments, cause in (
        (("keys", "revoke", made["id"]), "no key has that id"),
        (("keys", "create", "--team", "absent"), "there is no team 'absent'"),
        (("teams", "create", team[0]), "exists"),
        (("teams", "create", "Bad Name"), "invalid team name"),
    ):
        assert cause in operate(server, *arguments, status=1)
