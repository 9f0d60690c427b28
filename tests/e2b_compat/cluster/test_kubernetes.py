"""A node and its guard against a mock of the API. tests/cluster runs them on real Kubernetes."""

import asyncio
import contextlib
import itertools
import json
import logging
import re
import ssl
from types import SimpleNamespace

import pytest

from e2b_compat.cluster import guard, kubernetes, kubernetes_api
from engine.util import certificates
from tests.support.waiting import until

NODE, POD, TEMPLATE = "nodes/n1", "pods/guard-n1", "podtemplates/guard"


class MockApi:
    def __init__(self):
        template = {"metadata": {"labels": {}}, "spec": {"containers": [{"image": "old"}]}}
        self.objects = {
            NODE: {"spec": {}},
            TEMPLATE: {"metadata": {"name": "guard", "uid": "t"}, "template": template},
        }
        self.numbers, self.calls, self.fault = itertools.count(), 0, None

    async def serve(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                body = await reader.readexactly(int(re.search(r"Length: (\d+)", head)[1]))
                self.calls += 1
                if self.fault == "hang up":
                    return
                method, path = re.match(
                    r"(\w+) (?:/api/v1/)?(?:namespaces/ns/)?(\S+)", head
                ).groups()
                status, reply = self.answer(method, path, json.loads(body or "{}"))
                text = "<html>" if self.fault == "not JSON" else json.dumps(reply)
                writer.write(
                    f"HTTP/1.1 {status} \r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
                )

    def answer(self, method, path, body):
        if isinstance(self.fault, int):
            return self.fault, {"message": "no"}
        if method == "POST":
            number = str(next(self.numbers))
            body["metadata"] |= {"uid": number, "resourceVersion": number}
            self.objects[f"pods/{body['metadata']['name']}"] = body | {"status": {}}
            return 201, body
        if path not in self.objects:
            return 404, {}
        if method == "GET":
            return 200, self.objects[path]
        if body["preconditions"].items() <= self.objects[path]["metadata"].items():
            return 200, self.objects.pop(path)
        return 409, {}

    def evict(self):
        self.objects[POD]["metadata"] |= {"deletionTimestamp": "soon", "resourceVersion": "evicted"}

    async def settle(self):
        """Wait until its caller has had several more looks."""
        enough = self.calls + 12
        await until(lambda: self.calls > enough)


@pytest.fixture
async def api(tmp_path, monkeypatch):
    ca = certificates.make_ca("Kubernetes")
    (tmp_path / "server.pem").write_bytes(certificates.issue_certificate(ca, "localhost", 3))
    files = {"ca.crt": certificates.public_part(ca), "token": "secret", "namespace": "ns"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    context, mock = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), MockApi()
    context.load_cert_chain(tmp_path / "server.pem")
    monkeypatch.setattr(kubernetes_api, "ACCOUNT", tmp_path)
    for module in (kubernetes, guard):
        monkeypatch.setattr(module, "_POLL_S", 0.001)
    async with await asyncio.start_server(mock.serve, "127.0.0.1", 0, ssl=context) as server:
        port = str(server.sockets[0].getsockname()[1])
        variables = {"SERVICE_HOST": "localhost", "SERVICE_PORT": port}
        for name, value in (variables | {"NODE": "n1", "GUARD": "guard"}).items():
            monkeypatch.setenv(f"KUBERNETES_{name}", value)
        yield mock


@contextlib.asynccontextmanager
async def following():
    node = SimpleNamespace(outside_wish="open", outside_closed=frozenset(), is_empty=False)
    task = asyncio.create_task(kubernetes.follow(node))
    yield node
    assert task.cancel()
    await asyncio.wait([task])


@pytest.fixture
async def node(api):
    async with following() as node:
        await until(lambda: POD in api.objects)
        yield node


async def test_outside_the_chart_there_is_nothing_to_follow(monkeypatch):
    monkeypatch.delenv("KUBERNETES_NODE", raising=False)
    await kubernetes.follow(None)


@pytest.mark.parametrize(
    "closed", [{"unschedulable": True}, {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}]
)
async def test_a_drain_keeps_the_guard_until_the_node_is_empty(api, node, closed):
    api.objects[NODE]["spec"] = closed
    await until(lambda: node.outside_wish == "cordoned")
    api.evict()
    await api.settle()
    assert node.outside_wish == "draining" and POD in api.objects
    node.is_empty = True
    await api.settle()
    assert node.outside_wish == "draining" and POD not in api.objects
    api.objects[NODE]["spec"] = {}
    await until(lambda: node.outside_wish == "open" and POD in api.objects)


async def test_a_node_that_starts_on_a_drained_machine_stays_drained(api):
    api.objects[NODE]["spec"] = {"unschedulable": True}
    async with following() as node:
        await api.settle()
    assert node.outside_wish == "draining" and POD not in api.objects


@pytest.mark.parametrize("mishap", ["deleted", "failed", "outdated"])
async def test_an_open_node_replaces_its_guard_and_does_not_drain(api, node, mishap, caplog):
    caplog.set_level(logging.INFO)
    first = api.objects[POD]
    match mishap:
        case "deleted":
            api.evict()
        case "failed":
            first["status"]["phase"] = "Failed"
        case "outdated":
            api.objects[TEMPLATE]["template"]["spec"]["containers"] = [{"image": "new"}]
    await until(lambda: api.objects.get(POD, first) is not first)
    await api.settle()
    assert api.objects[POD]["metadata"]["uid"] == "1" and not caplog.messages


async def test_the_api_servers_are_closed_to_guests_as_they_change(api, node):
    for address in ("192.0.2.1", "192.0.2.2"):
        servers = {"endpoints": [{"addresses": [address]}], "ports": [{"port": 6443}]}
        api.objects[kubernetes._API_SERVERS] = servers
        await until(lambda address=address: node.outside_closed == {(address, 6443)})


async def test_uninstalling_does_not_drain_a_cordoned_node(api, node):
    api.objects[NODE]["spec"] = {"unschedulable": True}
    await until(lambda: node.outside_wish == "cordoned")
    del api.objects[TEMPLATE]
    api.evict()
    await api.settle()
    assert node.outside_wish == "cordoned"


@pytest.mark.parametrize("fault", ["hang up", "not JSON", 403, 503])
async def test_an_outage_changes_nothing_and_is_logged_once(api, node, fault, caplog):
    api.objects[NODE]["spec"] = {"unschedulable": True}
    await until(lambda: node.outside_wish == "cordoned")
    api.fault = fault
    await api.settle()
    assert node.outside_wish == "cordoned" and len(caplog.messages) == 1
    api.fault, api.objects[NODE]["spec"] = None, {}
    await until(lambda: node.outside_wish == "open")


@pytest.mark.parametrize("end", ["removed", "replaced", "uninstalled", "not evicted"])
async def test_an_evicted_guard_waits_through_an_outage_for_its_end(api, end):
    api.objects[POD] = {"metadata": {"uid": "mine"}}
    api.evict()
    standing = asyncio.create_task(guard.stand("guard-n1", "mine", asyncio.Event()))
    for fault in (None, "hang up", 503, None):
        api.fault = fault
        await api.settle()
    match end:
        case "removed":
            del api.objects[POD]
        case "replaced":
            api.objects[POD]["metadata"]["uid"] = "another"
        case "uninstalled":
            api.fault = 401
        case "not evicted":
            del api.objects[POD]["metadata"]["deletionTimestamp"]
    await asyncio.wait_for(standing, 10)
