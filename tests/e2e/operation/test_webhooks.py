import base64
import hashlib
import json
import socket
from pathlib import Path

import pytest
from e2b import Sandbox

from tests.support.egress import CANARY
from tests.support.internet import ALLOWED, HOST
from tests.support.waiting import eventually

CREATED, UPDATED, KILLED = (
    f"sandbox.lifecycle.{each}" for each in ("created", "updated", "killed")
)


class Hooks:
    def __init__(self, server, key):
        self._server, self._key = server, key

    def call(self, method, path="", **options):
        headers = {"X-API-Key": self._key}
        return self._server.request(method, f"/events/webhooks{path}", headers=headers, **options)

    def add(self, url, *events, **more):
        body = {"name": "hook", "url": url, "events": events, "signatureSecret": CANARY} | more
        return self.call("POST", json=body)

    def attempts(self, hook, **parameters):
        found = self.call("GET", f"/{hook['id']}/deliveries", params=parameters).json()
        return [attempt for group in found["data"] for attempt in group["attempts"]]


@pytest.fixture
def hooks(server, team):
    return Hooks(server, team[1])


def received(internet, path):
    return [json.loads(each.body) for each in internet.requests if each.path == path]


def test_events_are_signed_and_delivered_past_a_slow_receiver_and_never_below_the_floor(
    server, internet, team, hooks
):
    with socket.create_server(("0.0.0.0", 0)) as on_host:
        port = on_host.getsockname()[1]
        slow = hooks.add("https://allowed.test/stall", CREATED, UPDATED).json()
        private = [f"http://{each}:{port}/" for each in ("127.0.0.1", HOST, "intranet.test")]
        floored = [hooks.add(url, CREATED).json() for url in private]
        redirected = hooks.add("https://allowed.test/redirect", CREATED).json()
        hooks.add("https://allowed.test/disabled", CREATED, enabled=False)
        made = hooks.add("https://allowed.test/in?token=1", CREATED, KILLED)
        hook = made.json()
        assert made.status_code == 201 and hooks.call("GET", f"/{hook['id']}").json() == hook

        Sandbox.create().kill()  # Another team's.
        sandbox = Sandbox.create(api_key=team[1], metadata={"k": "é"})
        sandbox.set_timeout(600)
        sandbox.kill()
        eventually(lambda: len(hooks.attempts(hook)) == 2)
        assert received(internet, "/stall") and not internet.released.is_set()
        eventually(lambda: all(map(hooks.attempts, floored)))
        loopback, host, intranet = (hooks.attempts(each)[0]["errorClass"] for each in floored)
        # Until the gateway learns of the host's new address, the packet filter refuses it.
        assert loopback == intranet == "request_error" and host in (loopback, "transport_error")
        on_host.setblocking(False)
        with pytest.raises(BlockingIOError):
            on_host.accept()
    assert eventually(lambda: hooks.attempts(redirected))[0]["responseHttpStatusCode"] == 302
    assert set(internet.hosts_asked()) == {"allowed.test"} and not received(internet, "/disabled")
    assert {each.address for each in internet.requests} == {ALLOWED}

    created, killed = received(internet, "/in?token=1")
    assert (created["type"], created["sandbox_id"], created["version"]) == (
        CREATED,
        sandbox.sandbox_id,
        "v2",
    )
    assert (killed["sandbox_team_id"], killed["event_label"]) == (hook["teamId"], "kill")
    assert killed["event_data"].keys() == {"sandbox_metadata", "kill_reason", "execution"}
    request = next(each for each in internet.requests if each.path == "/in?token=1")
    digest = base64.b64encode(hashlib.sha256(CANARY.encode() + request.body).digest())
    assert request.header("e2b-signature") == [digest.decode().rstrip("=")]
    assert request.header("e2b-webhook-id") + request.header("e2b-signature-version") == [
        hook["id"],
        "v1",
    ]

    first = hooks.call(
        "GET", f"/{hook['id']}/deliveries", params={"limit": 1, "orderAsc": True}
    ).json()
    [attempt] = first["data"][0]["attempts"]
    assert [attempt["id"]] == request.header("e2b-delivery-id") and attempt["eventId"] == created[
        "id"
    ]
    assert (attempt["status"], attempt["responseBody"]) == ("success", "allowed.test says hello\n")
    rest = hooks.attempts(hook, cursor=first["nextCursor"], orderAsc=True)
    assert rest == hooks.attempts(hook, eventType=KILLED) and len(rest) == 1
    assert (
        hooks.attempts(hook, deliveryStatus="failed")
        == hooks.attempts(hook, end="2020-01-01")
        == []
    )
    stats = hooks.call("GET", f"/{hook['id']}/stats").json()
    assert (stats["total"], stats["failed"], sum(each["total"] for each in stats["buckets"])) == (
        2,
        0,
        2,
    )
    stored = b"".join(path.read_bytes() for path in (server.data / "api").iterdir())
    assert CANARY.encode() not in stored and CANARY not in hooks.call("GET").text

    # The connection to the slow receiver is still open, and belongs to the gateway's uid.
    owners = {
        line.split()[7]
        for line in Path(f"/proc/{server.process.pid}/net/tcp").read_text().splitlines()
        if f":{443:04X} 01 " in line
    }
    assert owners == {str(Path(f"/proc/{server.gateway_pid()}").stat().st_uid)} != {"0"}
    assert hooks.call("DELETE", f"/{slow['id']}").status_code == 200
    assert hooks.call("GET", f"/{slow['id']}").status_code == 404


def test_a_delivery_survives_a_crash_and_a_failed_one_is_tried_again(server, internet, team, hooks):
    cut = hooks.add("https://allowed.test/stall", CREATED).json()
    failing = hooks.add("https://allowed.test/redirect", CREATED).json()
    private = hooks.add("http://intranet.test/private", CREATED).json()
    done = hooks.add("https://allowed.test/done", CREATED, KILLED).json()
    sandbox = Sandbox.create(api_key=team[1])
    eventually(
        lambda: received(internet, "/stall") and hooks.attempts(done) and hooks.attempts(failing)
    )
    server.arm("kill.committed", "kill")
    with pytest.raises(Exception):  # noqa: B017
        sandbox.kill(retries=0)
    server.crash()
    internet.released.set()
    assert not received(internet, "/private")
    server.start("--egress-allow", "10.9.8.7:80")

    eventually(
        lambda: hooks.attempts(cut, deliveryStatus="success") and len(hooks.attempts(done)) == 2
    )
    assert len({each["id"] for each in received(internet, "/stall")}) == 1
    assert [each["type"] for each in received(internet, "/done")] == [CREATED, KILLED]
    changed = hooks.call("PATCH", f"/{failing['id']}", json={"url": "http://allowed.test/mended"})
    assert changed.json() == failing | {"url": "http://allowed.test/mended"}
    eventually(lambda: hooks.attempts(failing, deliveryStatus="success"))
    assert received(internet, "/mended") == received(internet, "/redirect")[:1]
    eventually(lambda: hooks.attempts(private, deliveryStatus="success"))
    server.stop()


def test_a_wrong_webhook_is_refused_with_its_cause(hooks):
    for arguments, more, cause in (
        (("file:///etc/passwd", CREATED), {}, "the URL must be"),
        (("https://a.test", "created"), {}, "unknown event type 'created'"),
        (("https://a.test",), {}, "events"),
        (("https://a.test", CREATED), {"signatureSecret": ""}, "signatureSecret"),
    ):
        refusal = hooks.add(*arguments, **more)
        assert refusal.status_code == 400 and cause in refusal.text
    replies = [hooks.add("https://a.test", CREATED, enabled=False) for _ in range(21)]
    assert "at most 20 webhooks" in replies[-1].text and len(hooks.call("GET").json()) == 20
