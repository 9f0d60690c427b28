import asyncio
import datetime
import json
import os
import time

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Volume,
)

from tests.support.guest import sh
from tests.support.waiting import eventually


def seconds_left(sandbox):
    return sandbox.get_info().end_at.timestamp() - time.time()


@pytest.mark.quick
async def test_the_async_client_does_the_main_job(server):
    sandbox = await AsyncSandbox.create(envs={"A": "1 '$x"}, metadata={"k": "v"}, timeout=100)
    await sandbox.files.write("f", "text")
    assert (
        await sandbox.commands.run('cat f; echo " $A $E2B_SANDBOX"')
    ).stdout == "text 1 '$x true\n"
    again = await AsyncSandbox.connect(sandbox.sandbox_id)
    await again.set_timeout(50)
    info = await again.get_info()
    assert (info.metadata, info.name, info.cpu_count, info.memory_mb) == (
        {"k": "v"},
        "base",
        2,
        512,
    )
    assert await again.files.read("f") == "text" and await again.is_running()
    assert await again.kill() and not await again.kill() and not await sandbox.is_running()


def test_connect_only_extends_and_set_timeout_replaces(server):
    sandbox = Sandbox.create(timeout=1800)
    end = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id).get_info().end_at == end
    sandbox.connect(timeout=4000)
    assert seconds_left(sandbox) > 3900
    sandbox.set_timeout(10)
    assert seconds_left(sandbox) <= 10
    assert (
        server.request(
            "POST", f"/sandboxes/{sandbox.sandbox_id}/refreshes", json={"duration": 99}
        ).status_code
        == 204
    )
    assert seconds_left(sandbox) > 50
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()


@pytest.mark.quick
def test_no_key_or_token_but_the_right_one_gets_in(server, sandbox):
    other, path = Sandbox.create(), f"/sandboxes/{sandbox.sandbox_id}"
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    for headers in (
        {},
        {"X-API-Key": ""},
        {"X-API-Key": server.token(sandbox)},
        {"X-API-Key": b"\xff"},
    ):
        for method, route in (
            ("GET", path),
            ("DELETE", path),
            ("GET", "/v2/sandboxes"),
            ("GET", "/volumes"),
        ):
            assert server.request(method, route, headers=headers).json()["code"] == 401
    wrong = (
        {},
        *({"X-Access-Token": each} for each in ("", server.token(other), server.api_key, b"\xff")),
    )
    routes = [
        "POST /process.Process/Start",
        "POST /filesystem.Filesystem/Stat",
        "GET /envs",
        "GET /metrics",
    ]
    for route in [*routes, "GET /files?path=/etc/passwd", "POST /files?path=x"]:
        for headers in wrong:
            reply = server.request(
                *route.split(), host=f"49983-{sandbox.sandbox_id}", headers=headers
            )
            assert (reply.status_code, reply.json()["code"]) == (401, 401)
    assert server.envd(sandbox, "GET", "/envs").json()["E2B_SANDBOX_ID"] == sandbox.sandbox_id
    stored = b"".join(path.read_bytes() for path in server.data.glob("*.db*"))
    assert server.api_key.encode() not in stored and server.token(sandbox).encode() not in stored


def test_one_origin_routes_by_headers(server, sandbox):
    url = f"https://sandbox.{server.domain}"
    assert (
        sh(
            Sandbox.connect(sandbox.sandbox_id, api_url=url, sandbox_url=url),
            "echo $E2B_SANDBOX_ID",
        )
        == sandbox.sandbox_id
    )


@pytest.mark.parametrize(
    ("feature", "attempt"),
    [
        ("mcp", lambda: Sandbox.create(mcp={"duckduckgo": {}})),
        ("mcp", lambda: Sandbox.create(mcp={})),
        ("volumeMounts", lambda: Sandbox.create(volume_mounts={"/data": "volume"})),
        ("volumeMounts", lambda: Volume.create("volume")),
        (
            "iam",
            lambda: Sandbox.create(
                iam={"tokens": {"t": {"audience": "a", "token_type": "JWT-SVID"}}}
            ),
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, feature, attempt):
    with pytest.raises(Exception, match=f"400: .*{feature}.*COMPATIBILITY.md"):
        attempt()
    assert not server.vms()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "truncated"),
        (b"{}", 400, "templateID"),
        ({"templateID": "nope"}, 404, "nope"),
        ({"templateID": "base:v9"}, 404, "v9"),
        ({"templateID": "../../etc"}, 400, "invalid template name"),
        ({"timeout": 0}, 400, "timeout"),
        ({"timeout": "soon"}, 400, "timeout"),
        ({"timeout": 10**30}, 400, "timeout"),
        ({"cpuCount": 3}, 400, "CPU count"),
        ({"memoryMB": 10**9}, 400, "memory"),
        ({"envVars": {"A=B": "c"}}, 400, "A=B"),
        ({"envVars": {"A": "x" * 200_000}}, 400, "limit"),
        ({"metadata": {"a": "x" * 70_000}}, 400, "metadata"),
        ({"metadata": {"a": "x" * 2**21}}, 413, "limit"),
        ({"network": {"allowEverything": True}}, 400, "allowEverything"),
        ({"network": {"maskRequestHost": "a\r\nb: c"}}, 400, "maskRequestHost"),
        ({"network": {"httpsPorts": [49983]}}, 400, "httpsPorts"),
        ({"autoPauseMemory": False}, 400, "autoPause"),
        ({"pausedRetentionSeconds": 5}, 400, "pausedRetentionSeconds"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_create_names_its_cause(server, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps({"templateID": "base", **body})
    reply = server.request("POST", "/v2/sandboxes", content=content)
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert cause in reply.json()["message"]


def test_unknown_routes_are_refused_and_unknown_fields_are_logged_once(server):
    assert server.request("GET", "/nothing").json()["code"] == 404
    assert server.request("PATCH", "/sandboxes").json()["code"] == 405
    assert server.request("GET", "/health", host="99999-abc").status_code == 400
    for _ in range(2):
        assert (
            server.request(
                "POST", "/sandboxes", json={"templateID": "base", "new\nfield": 1}
            ).status_code
            == 201
        )
    assert server.log.read_text().count("'new\\nfield in POST /sandboxes'") == 1


def test_a_full_host_says_so_and_recovers(server):
    server.restart("--max-sandboxes", "2")
    first, _ = Sandbox.create(), Sandbox.create()
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        Sandbox.create()
    assert [type(each) for each in first.fork()] == [RateLimitException]
    first.pause()
    Sandbox.create()
    server.clear()
    memory_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    server.restart("--memory-overcommit", str(800 / memory_mib))
    Sandbox.create()
    assert server.request("POST", "/sandboxes", json={"templateID": "base"}).status_code == 429
    server.stop()


def test_a_create_that_was_refused_can_be_repeated_with_its_idempotency_key(server):
    for _ in range(2):
        with pytest.raises(SandboxException, match="'absent' not found"):
            Sandbox.create("absent", idempotency_key="refused")


async def test_an_idempotency_key_makes_one_sandbox_even_across_a_restart(server):
    server.arm("start.launched", "sleep 4")
    creating = asyncio.create_task(AsyncSandbox.create(idempotency_key="one"))
    await asyncio.to_thread(eventually, lambda: server.fired("start.launched"))
    with pytest.raises(SandboxException, match=r"409.*in progress"):
        await AsyncSandbox.create(idempotency_key="one")
    first = await creating
    server.restart()
    again = Sandbox.create(idempotency_key="one")
    assert again.sandbox_id == first.sandbox_id and sh(again, "echo ok") == "ok"
    with pytest.raises(SandboxException, match=r"409.*different request"):
        Sandbox.create(idempotency_key="one", timeout=77)
    assert len(server.listed()) == 1


def test_the_sandbox_list_is_filtered_ordered_and_paged(server):
    awkward = {"a b": "c&d/%=+é"}
    ids = [
        Sandbox.create(metadata={"n": str(n), **(awkward if n % 2 else {})}).sandbox_id
        for n in range(4)
    ]
    Sandbox.pause(ids[1])

    def listed(**query):
        return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]

    assert listed() == listed(template="base") == ids[::-1]
    assert listed(metadata=awkward) == [ids[3], ids[1]]
    assert listed(metadata={**awkward, "n": "0"}) == listed(template="nope") == []
    assert listed(state=[SandboxState.PAUSED]) == [ids[1]]
    assert listed(started_after=Sandbox.get_info(ids[2]).started_at) == [ids[3], ids[2]]
    assert [
        each["sandboxID"] for each in server.request("GET", "/v2/sandboxes?order=asc").json()
    ] == ids
    assert len(server.request("GET", "/sandboxes").json()) == 3
    pages = Sandbox.list(limit=2)
    assert [info.sandbox_id for info in pages.next_items()] == [ids[3], ids[2]]
    Sandbox.kill(ids[2])
    assert [info.sandbox_id for info in pages.next_items()] == [
        ids[1],
        ids[0],
    ] and not pages.has_next
    for query in (
        "nextToken=x",
        "limit=0",
        "limit=101",
        "state=gone",
        "template=base:v1",
        "startedAfter=x",
    ):
        assert server.request("GET", f"/v2/sandboxes?{query}").json()["code"] == 400


def test_a_sandbox_reports_its_metrics_and_logs(server, sandbox):
    busy = sandbox.commands.run("while :; do :; done", background=True)
    latest = eventually(lambda: [each for each in sandbox.get_metrics() if each.cpu_used_pct > 5])[
        -1
    ]
    assert latest.cpu_count == 2 and 0 < latest.mem_used < latest.mem_total <= 512 * 2**20
    assert 0 < latest.disk_used < latest.disk_total
    assert sandbox.get_metrics(start=datetime.datetime.now() + datetime.timedelta(hours=1)) == []
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    assert list(
        server.request("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id}").json()[
            "sandboxes"
        ]
    ) == [sandbox.sandbox_id]
    assert server.envd(sandbox, "GET", "/metrics").json()["mem_total"] == latest.mem_total
    lines = [
        json.loads(each["line"])["message"] for each in server.request("GET", path).json()["logs"]
    ]
    assert lines == ["Sandbox created from base", f"Process {busy.pid} started"]
    newest = server.request("GET", f"/v2{path}?direction=backward&limit=1").json()["logs"]
    assert [each["message"] for each in newest] == lines[1:]
