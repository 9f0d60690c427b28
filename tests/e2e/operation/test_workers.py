"""A server with several API workers and gateway processes behaves as one with one of each."""

import collections
import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from tests.support.clients import operate
from tests.support.egress import curl, guest, only
from tests.support.guest import sh
from tests.support.lines import Line, line_to_each_worker
from tests.support.server import has_ended
from tests.support.waiting import eventually

WORKERS = 3
NEW = {"templateID": "base", "timeout": 3600}


@pytest.fixture(scope="module", autouse=True)
def several_of_each(shared_server):
    if shared_server.running:
        shared_server.stop()
    shared_server.start("--api-workers", str(WORKERS), "--gateways", "2")
    eventually(lambda: shared_server.log.read_text().rstrip().endswith("e2b-compat console"))
    yield
    processes = shared_server.children("api_process") + shared_server.children("gateway.main")
    shared_server.stop()
    assert len(processes) == WORKERS + 2 and all(map(has_ended, processes))


@pytest.fixture
def new_line(server):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Line(server)))


@pytest.fixture
def lines(server):
    with line_to_each_worker(server) as lines:
        assert len(lines) == WORKERS
        yield lines


def at_once(lines, *request, **headers):
    with ThreadPoolExecutor(len(lines)) as threads:
        return list(threads.map(lambda line: line(*request, **headers), lines))


def test_connections_and_commands_spread_over_the_workers(server, sandbox, new_line):
    shares = collections.Counter(new_line().worker() for _ in range(20 * WORKERS))
    assert len(shares) == WORKERS and min(shares.values()) >= 5
    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(lambda n: sh(sandbox, f"echo {n}"), range(18))) == [
            *map(str, range(18))
        ]
    # Whichever workers saw them, every start and end is in the history at once.
    processes = server.get(f"/sandboxes/{sandbox.sandbox_id}/history")["processes"]
    assert [each["exitCode"] for each in processes] == [0] * 18


def test_a_change_to_a_key_or_team_holds_in_every_worker_once_it_is_acknowledged(
    server, lines, team
):
    def statuses(key):
        return [line("GET", "/v2/sandboxes", key=key)[0] for line in lines]

    name, operator = team[0], server.operator_key
    for line in lines:
        made = line("POST", "/operator/keys", {"team": name}, operator)[1]
        assert statuses(made["key"]) == [200] * WORKERS
        for suspended, status in ((True, 403), (False, 200)):
            line("PATCH", f"/operator/teams/{name}", {"suspended": suspended}, operator)
            assert statuses(made["key"]) == [status] * WORKERS
        assert line("DELETE", f"/operator/keys/{made['id']}", key=operator)[0] == 204
        assert statuses(made["key"]) == [401] * WORKERS


def test_a_teams_limit_and_an_idempotency_key_hold_across_workers(server, lines, team):
    operate(server, "teams", "set", team[0], "--max-sandboxes", "1")
    replies = at_once(lines, "POST", "/v2/sandboxes", NEW, team[1])
    assert sorted(status for status, _ in replies) == [201, 429, 429]

    request = "POST", "/v2/sandboxes", NEW
    replies = at_once(lines, *request, Idempotency_Key="once")
    (made,) = server.listed()
    assert {body["sandboxID"] for status, body in replies if status != 409} == {made}
    assert {line(*request, Idempotency_Key="once")[1]["sandboxID"] for line in lines} == {made}


def test_what_every_worker_counts_is_added_up(server, lines, team):
    def timed_requests():
        bearer = f"Bearer {operate(server, 'keys', 'metrics').strip()}"
        text = lines[-1]("GET", "/metrics", Authorization=bearer)[1]
        found = re.search(r'_count{method="POST",route="/sandboxes",status="404"} (\d+)', text)
        return int(found[1]) if found else 0

    before = timed_requests()
    lines[-1]("GET", "/v2/sandboxes", key=team[1])
    keys = lines[1]("GET", "/operator/keys", key=server.operator_key)[1]
    assert [bool(each["last_used"]) for each in keys if each["team"] == team[0]] == [True]
    at_once(lines, "POST", "/sandboxes", {"templateID": "absent"}, team[1])
    assert [each["count"] for each in lines[1]("GET", "/gaps", key=team[1])[1]] == [WORKERS]
    assert timed_requests() == before + WORKERS


def test_the_other_workers_serve_on_while_the_first_is_started_again(server, lines, sandbox):
    first = lines[0].worker()
    os.kill(first, signal.SIGSTOP)
    assert lines[1]("GET", f"/sandboxes/{sandbox.sandbox_id}")[1]["state"] == "running"
    os.kill(first, signal.SIGKILL)
    assert lines[1]("GET", "/secrets") == (200, [])  # This one waits for the new first worker.
    assert lines[2]("DELETE", f"/sandboxes/{sandbox.sandbox_id}")[0] == 204
    assert len(server.children("api_process")) == WORKERS


def test_sandboxes_spread_over_gateways_and_each_gateway_is_replaced_by_itself(server, internet):
    def serves(pid):
        return sum(name.startswith("socket:") for name in server.descriptors(pid))

    gateways = server.children("gateway.main")
    idle = list(map(serves, gateways))
    both = [guest(only("allowed.test")) for _ in gateways]
    assert all(serves(pid) >= before + 5 for pid, before in zip(gateways, idle, strict=True))
    os.kill(gateways[0], signal.SIGKILL)
    eventually(lambda: has_ended(gateways[0]))
    for sandbox in both:
        eventually(
            lambda each=sandbox: (
                curl(each, "http://allowed.test/") == curl(both[1], "http://allowed.test/") != ""
            )
        )
        curl(sandbox, "http://forbidden.test/")
        eventually(lambda each=sandbox: server.reasons(each))
    assert set(internet.hosts_asked()) == {"allowed.test"}
    assert gateways[1] in server.children("gateway.main")


def test_vms_start_again_after_their_spawner_has_died(server, sandbox):
    (spawner,) = server.children("spawner_main")
    os.kill(spawner, signal.SIGKILL)
    eventually(lambda: has_ended(spawner))
    assert sh(sandbox, "echo old") + sh(Sandbox.create(), "echo new") == "oldnew"
