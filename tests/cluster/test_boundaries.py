"""Who can reach a cluster's parts, and that teams' rules hold whichever front is asked."""

import shlex
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.util import certificates
from tests.support.cluster import NODE_PORT
from tests.support.waiting import eventually

BASE = {"templateID": "base", "timeout": 3600}


@pytest.mark.parametrize("certificate", [None, "another CA's"])
def test_a_node_refuses_a_caller_without_the_clusters_certificate(cluster, tmp_path, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        ca = certificates.make_ca("Cluster fronts", for_client=True)
        pem = certificates.issue_certificate(ca, "front.cluster", 3, for_client=True)
        (tmp_path / "pem").write_bytes(pem)
        context.load_cert_chain(tmp_path / "pem")
    with socket.create_connection((cluster.address("n1"), NODE_PORT), 30) as plain:
        try:
            with context.wrap_socket(plain) as sock:
                sock.sendall(b"GET /link HTTP/1.1\r\nhost: node\r\n\r\n")
                answer = sock.recv(1000)
        except (ssl.SSLError, ConnectionError):
            answer = b""
    assert answer == b""


def test_no_guest_reaches_any_part_of_the_cluster(cluster):
    sandbox = cluster.create_on("n1")
    path = f"/sandboxes/{sandbox.sandbox_id}/egress"

    def reached():
        """Have root in the guest try them all, and return those that the gateway let through."""
        places, earlier = set(cluster.forbidden), len(cluster.get(path))
        urls = shlex.join(f"http://{address}:{port}/" for address, port in places)
        sandbox.commands.run(f"curl --silent --max-time 20 {urls} || true", user="root", timeout=0)
        refusals = (each for each in cluster.get(path)[earlier:] if not each["allowed"])
        return places - {(each["address"], each["port"]) for each in refusals}

    eventually(lambda: not reached(), 60)  # A new front is known to the nodes within seconds.


def test_a_teams_limit_holds_across_fronts_and_nodes(cluster):
    cluster.open_only("n1", "n2")
    cluster.admin("POST", "/teams", json={"name": "small", "max_sandboxes": 2}, front=0)
    key = cluster.admin("POST", "/keys", json={"team": "small"}, front=1).json()["key"]

    def create(number):
        return cluster.request("POST", "/sandboxes", json=BASE, key=key, front=number % 2)

    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(create, range(6)))
    assert sorted(each.status_code for each in replies) == [201, 201, 429, 429, 429, 429]
    assert len(cluster.listed(key=key)) == 2

    paused = next(iter(cluster.listed(key=key)))
    cluster.request("POST", f"/sandboxes/{paused}/pause", key=key, front=0)
    assert create(1).status_code == 201
    resume = f"/sandboxes/{paused}/connect"
    assert cluster.request("POST", resume, json={}, key=key, front=1).status_code == 429
    cluster.admin("PATCH", "/teams/small", json={"max_sandboxes": 3}, front=0)
    assert cluster.request("POST", resume, json={}, key=key, front=1).status_code == 201


def test_a_revoked_key_is_refused_by_the_other_front_at_once(cluster):
    made = cluster.admin("POST", "/keys", json={"team": "default"}, front=0).json()
    assert cluster.request("GET", "/sandboxes", key=made["key"], front=1).status_code == 200
    cluster.admin("DELETE", f"/keys/{made['id']}", front=0).raise_for_status()
    assert cluster.request("GET", "/sandboxes", key=made["key"], front=1).status_code == 401


def test_an_idempotency_key_makes_one_sandbox_across_fronts(cluster, request):
    def create(front):
        headers = {"Idempotency-Key": request.node.name}
        return cluster.request("POST", "/sandboxes", json=BASE, headers=headers, front=front)

    with ThreadPoolExecutor(4) as threads:
        racing = list(threads.map(create, [0, 1, 0, 1]))
    assert {each.status_code for each in racing} <= {201, 409}
    answered = [each for each in (*racing, create(0), create(1)) if each.status_code == 201]
    assert len(answered) >= 3
    assert {each.json()["sandboxID"] for each in answered} == cluster.listed().keys()
    assert len(cluster.listed()) == 1
