import csv
import datetime
import io
import json
import time
import uuid

import pytest
from e2b import CommandExitException, ConnectionConfig, Sandbox, TimeoutException
from e2b.api.client.api.sandboxes import get_unstable_sandboxes_sandbox_id_record as record_route
from e2b.api.client_sync import get_api_client
from prometheus_client.parser import text_string_to_metric_families

from e2b_compat.services.credentials import key_id
from tests.support.clients import operate
from tests.support.egress import curl, only
from tests.support.guest import sh
from tests.support.waiting import eventually


def as_json(server, *arguments):
    return json.loads(operate(server, *arguments, "--json"))


def kinds(events):
    return [each["type"].removeprefix("sandbox.lifecycle.") for each in events]


def seconds(text):
    return datetime.datetime.fromisoformat(text).timestamp()


def test_an_operator_can_tell_why_each_sandbox_ended_and_bill_for_it(server, internet, team):
    name, key = team
    by_sdk, expired, by_operator = (
        Sandbox.create(
            api_key=key, metadata={"case": case, "odd": "a&b=\x1b%"}, network=only("allowed.test")
        )
        for case in ("sdk", "expired", "operator")
    )
    expired.set_timeout(1)
    curl(by_sdk, "https://allowed.test https://forbidden.test")
    eventually(by_sdk.get_metrics)
    [shown] = as_json(
        server, "sandboxes", "list", "--metadata", "case=sdk", "--metadata", "odd=a&b=\x1b%"
    )
    assert shown["sandboxID"] == by_sdk.sandbox_id and 0 < shown["memUsed"] < 512 * 2**20
    assert "case=sdk,odd=a&b=\\x1b%" in operate(server, "sandboxes", "list", "--team", name)
    eventually(lambda: not expired.is_running())
    operate(server, "sandboxes", "kill", by_operator.sandbox_id)
    password = uuid.uuid4().hex
    with pytest.raises(CommandExitException):
        sh(by_sdk, f": {password}; exit 3", user="root")
    by_sdk.kill()  # At once, while the command's notes are still on their way.
    server.restart()

    ended = as_json(server, "sandboxes", "list", "--ended", "--team", name)
    assert {each["metadata"]["case"]: (each["endReason"], each["endedBy"]) for each in ended} == {
        "sdk": ("request", key_id(key)),
        "expired": ("timeout", None),
        "operator": ("admin", "operator"),
    }
    assert as_json(server, "sandboxes", "list", "--ended", "--team", name, "--limit=1") == ended[:1]
    assert {each["createdBy"] for each in ended} == {key_id(key)}
    table = operate(
        server, "sandboxes", "list", "--ended", "--team", name, "--metadata=case=expired"
    )
    assert table.splitlines()[1].split()[:4] == [expired.sandbox_id, name, "base", "timeout"]
    for sandbox, why in ((by_sdk, "a client killed it"), (by_operator, "the operator killed it")):
        assert f"{sandbox.sandbox_id}: Sandbox ended because {why}" in server.log.read_text()

    inspected = as_json(server, "sandboxes", "inspect", by_sdk.sandbox_id)
    outcomes = [
        (each["user"], each["exitCode"], each["command"]) for each in inspected["processes"]
    ]
    assert inspected["team"] == name and outcomes == [("root", 0, None), ("root", 3, None)]
    assert "exit 3" in operate(server, "sandboxes", "inspect", by_sdk.sandbox_id)
    assert password.encode() not in b"".join(
        each.read_bytes() for each in server.data.glob("history.db*")
    )
    audit = operate(server, "egress", by_sdk.sandbox_id)
    assert (
        "allow request    allowed.test:443" in audit and "DENY  dns        forbidden.test" in audit
    )
    assert Sandbox.get_metrics(by_sdk.sandbox_id, api_key=key)
    logs = server.request(
        "GET", f"/v2/sandboxes/{by_sdk.sandbox_id}/logs", headers={"X-API-Key": key}
    )
    assert "exit status 3" in logs.text and "Sandbox created" in logs.text

    hours = sum(seconds(each["endedAt"]) - seconds(each["createdAt"]) for each in ended) / 3600
    [use] = as_json(server, "usage", "--team", name, "--by", "all")
    assert use["sandbox_hours"] == pytest.approx(hours, rel=0.05)
    assert (use["vcpu_hours"], use["memory_gib_hours"]) == pytest.approx(
        (hours * 2, hours / 2), rel=0.05
    )
    rows = list(csv.DictReader(io.StringIO(operate(server, "usage", "--csv", "--by", "hour"))))
    own = [float(each["vcpu_hours"]) for each in rows if each["team"] == name]
    assert sum(own) == pytest.approx(use["vcpu_hours"], abs=1e-5)
    assert (
        name in operate(server, "usage") and as_json(server, "usage", "--until", "2020-01-01") == []
    )
    assert "whole hour" in operate(server, "usage", "--since", "2020-01-01T00:30", status=1)

    token = server.request(
        "GET", "/operator/metrics-key", headers={"X-API-Key": server.operator_key}
    )
    scraped = server.request(
        "GET", "/metrics", headers={"Authorization": f"Bearer {token.json()['key']}"}
    )
    samples = {
        (each.name.removeprefix("e2b_compat_sandbox_"), each.labels.get("reason")): each.value
        for family in text_string_to_metric_families(scraped.text)
        for each in family.samples
        if each.labels.get("team") == name
    }
    assert [samples["ends_total", each] for each in ("request", "timeout", "admin", "lost")] == [
        1,
        1,
        1,
        0,
    ]
    assert samples["vcpu_seconds_total", None] == pytest.approx(use["vcpu_hours"] * 3600, abs=0.01)


def test_events_team_metrics_and_the_record_of_a_run_are_served_as_at_e2b(server, team):
    def get(path, **parameters):
        return server.request("GET", path, headers={"X-API-Key": team[1]}, params=parameters)

    began = int(time.time())
    sandbox = Sandbox.create(api_key=team[1], metadata={"k": "v"})
    sandbox.set_timeout(600)
    [child] = sandbox.fork(timeout=600)
    assert get("/v2/sandboxes", limit=1).headers["X-Total-Running"] == "2"
    sandbox.pause()
    assert get("/v2/sandboxes", metadata="k=v").headers["X-Total-Running"] == "1"
    assert get("/v2/sandboxes", metadata="k=w").headers["X-Total-Running"] == "0"
    assert "X-Total-Running" not in get("/v2/sandboxes", state="paused").headers
    sandbox.connect().kill()

    path = f"/events/sandboxes/{sandbox.sandbox_id}"
    created, updated, _, paused, resumed, killed = events = get(path, orderAsc="true").json()
    assert kinds(events) == ["created", "updated", "checkpointed", "paused", "resumed", "killed"]
    assert kinds(get(path, offset=1, limit=2).json()) == ["resumed", "paused"]
    wanted = [created["type"], killed["type"]]
    assert kinds(get("/events/sandboxes", types=wanted).json()) == ["killed", "created", "created"]
    assert all(uuid.UUID(created[each]) for each in ("id", "sandboxTeamId", "sandboxBuildId"))
    assert (created["version"], created["eventData"]) == ("v2", {"sandbox_metadata": {"k": "v"}})
    assert seconds(updated["eventData"]["set_timeout"]) == pytest.approx(
        seconds(updated["timestamp"]) + 600, abs=1
    )
    runs = [each["sandboxExecutionId"] for each in (created, paused, resumed, killed)]
    assert (
        runs[0] == runs[1] != runs[2] == runs[3] and killed["eventData"]["kill_reason"] == "request"
    )
    ran_ms = (seconds(paused["timestamp"]) - seconds(created["timestamp"])) * 1000
    execution = paused["eventData"]["execution"]
    assert execution["execution_time"] == pytest.approx(ran_ms, abs=1000)
    assert (execution["vcpu_count"], execution["memory_mb"]) == (2, 512)
    for wrong in ({"limit": 101}, {"types": "created"}, {"orderAsc": "up"}):
        assert get(path, **wrong).status_code == 400
    assert get("/events/sandboxes/absent").status_code == 404

    client = get_api_client(ConnectionConfig(api_key=team[1]))
    last, running = (record_route.sync(each.sandbox_id, client=client) for each in (sandbox, child))
    assert last.started_at.timestamp() == pytest.approx(seconds(resumed["timestamp"]), abs=1)
    assert (
        last.stopped_at.timestamp() == seconds(killed["timestamp"]) and running.stopped_at is None
    )

    metrics = f"/teams/{created['sandboxTeamId']}/metrics"
    steps = get(metrics, start=began - 10).json()
    assert steps[0]["concurrentSandboxes"] == 0 and steps[-1]["concurrentSandboxes"] >= 1
    assert sum(each["sandboxStartRate"] for each in steps) * 5 == pytest.approx(3)
    assert get(f"{metrics}/max", metric="concurrent_sandboxes").json()["value"] == 2


def test_a_crash_loses_no_event_and_commands_are_kept_when_the_operator_asks(server):
    server.arm("history.writing", "sleep 3600")  # So the events get no further than the records.
    eventually(lambda: server.fired("history.writing"))
    killed, kept = Sandbox.create(), Sandbox.create(timeout=3600)
    killed.kill()
    server.crash()
    server.start("--history-commands")
    try:
        assert kinds(server.get(f"/events/sandboxes/{killed.sandbox_id}")) == ["killed", "created"]
        sh(kept, "echo 'it is kept'")
        kept.commands.run("sleep 600", background=True).kill()
        path = f"/sandboxes/{kept.sandbox_id}/history"
        eventually(lambda: server.get(path)["processes"][-1]["signal"] == 9)
        assert "it is kept" in server.get(path)["processes"][0]["command"]
        with pytest.raises(TimeoutException):
            kept.commands.run("sleep 600", timeout=3)
        eventually(lambda: server.get(path)["processes"][-1]["timedOut"])
    finally:
        server.restart()
    assert kept.is_running()
    assert [(each["event"], each["reason"]) for each in server.get(path)["events"]] == [
        ("created", "request"),
        ("paused", "server_stop"),
        ("resumed", "server_start"),
    ]


def test_with_no_history_a_sandbox_has_its_log_only_while_it_lives(server):
    server.restart("--history-days", "0")
    try:
        sandbox = Sandbox.create()
        logs = f"/v2/sandboxes/{sandbox.sandbox_id}/logs"
        assert "Sandbox created" in server.request("GET", logs).text
        assert server.get(f"/events/sandboxes/{sandbox.sandbox_id}") == []
        sandbox.kill()
        assert server.request("GET", logs).status_code == 404
    finally:
        server.stop()
