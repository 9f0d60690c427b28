"""What only the chart, on real Kubernetes, can show."""

import base64
import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from e2b import Sandbox

from e2b_compat.check.scenarios import SCENARIOS
from engine.util import certificates
from tests.support.assets import REPOSITORY
from tests.support.clients import clean_environment, cli, output_of
from tests.support.cluster_internet import open_to_nodes
from tests.support.guest import count, start_counter
from tests.support.kubernetes import image, programs
from tests.support.kubernetes.cluster import CHART, NODE_PORT, RELEASE
from tests.support.kubernetes.lab import is_ready
from tests.support.kubernetes.machines import kill_started
from tests.support.waiting import accepts

pytestmark = pytest.mark.kubernetes

REQUIRED = {
    "domain": "sandbox.example.com",
    "image.repository": "localhost/e2b-compat",
    "database.url": "postgresql://database.example.com/e2b",
    "objectStore.url": "s3://bucket/prefix",
}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": ANYTHING}}
        ],
    },
}


def helm(*arguments, values):
    flags = [f"--set={name}={value}" for name, value in values.items()]
    command = [programs.conda_forge() / "bin/helm", *arguments, CHART, *flags]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment())


def client_variables():
    names = ("E2B_DOMAIN", "E2B_API_KEY", "SSL_CERT_FILE")
    return clean_environment() | {name: os.environ[name] for name in names}


def counting_on_each_node(cluster):
    """Return a sandbox on each node, with the pid of its counter."""
    made = [(each, start_counter(each)) for each in map(cluster.create_on, cluster.nodes)]
    cluster.open_only(*cluster.nodes)
    assert advance(made) == {1}
    return made


def advance(counters):
    return {count(sandbox, pid) for sandbox, pid in counters}


def all_vmms(cluster):
    return {name: cluster.vmm_pids(name) for name in cluster.nodes}


def fetch(address, name, ca, path, headers):
    """Like Prometheus, which asks by address and checks the certificate for a name."""
    connection = http.client.HTTPConnection(*address)
    trust = ssl.create_default_context(cadata=ca)
    with trust.wrap_socket(socket.create_connection(address), server_hostname=name) as sock:
        connection.sock = sock
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_the_chart_passes_lint():
    result = helm("lint", "--strict", values=REQUIRED)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        *(({name: ""}, name) for name in REQUIRED),
        ({"database.existingSecret": "both"}, "one of database.url"),
        ({"domain": "https://sandbox.example.com"}, "domain"),
        ({"front.replica": 3}, "replica"),
        ({"node.settings.data_dir": "/data"}, "Remove data_dir"),
        ({"serviceMonitor.enabled": "true"}, "serviceMonitor.existingSecret"),
    ],
)
def test_a_missing_or_wrong_value_is_named(change, complaint):
    result = helm("template", values=REQUIRED | change)
    assert result.returncode and complaint in result.stderr


def test_a_domain_without_a_port_is_not_given_the_pods_port():
    assert helm("template", values=REQUIRED).stdout.count('"sandbox.example.com:443"') == 2


def test_the_hello_example_runs(cluster):
    said = output_of([sys.executable, REPOSITORY / "examples/hello.py"], client_variables())
    assert said.endswith("HELLO FROM A MICROVM\nKilled; still running: False")


@pytest.mark.parametrize(
    "area", sorted({name.split(".")[0] for name in SCENARIOS} - {"interpreter"})
)
def test_each_scenario_of_check_has_its_expected_outcome(cluster, simulation, area):
    names = [name for name in SCENARIOS if name.startswith(f"{area}.")]
    with open_to_nodes(simulation):
        result = cli("check", "--json", "--only", area, env=client_variables())
    outcomes = {
        name: each["outcome"] for name, each in json.loads(result.stdout)["results"].items()
    }
    expected = "unsupported" if area == "platform" else "pass"
    assert outcomes == dict.fromkeys(names, expected), result.stdout


def test_kubectl_drain_moves_every_sandbox_with_its_processes(cluster):
    counters, kubectl = counting_on_each_node(cluster), cluster.lab.kubectl
    try:
        kubectl("cordon", "n1")
        cluster.wait_for(lambda: cluster.states()["n1"] == "cordoned")
        assert cluster.vmm_pids("n1")
        kubectl("drain", "n1", "--ignore-daemonsets", "--timeout=10m")
        assert not cluster.vmm_pids("n1")
        cluster.kill_node("n1")  # As the operator now may.
        try:
            assert advance(counters) == {2}
            assert len(cluster.vmm_pids("n2")) == len(counters)
        finally:
            cluster.start_node("n1")
        cluster.wait_for(lambda: cluster.states()["n1"] == "drained")
    finally:
        kubectl("uncordon", "n1")
    cluster.wait_for(lambda: cluster.states()["n1"] == "open")
    cluster.wait_for(lambda: any(map(is_ready, cluster.pods("guard", "n1"))))


def test_a_drain_waits_for_as_long_as_a_sandbox_cannot_be_saved(cluster):
    counters = counting_on_each_node(cluster)
    drain = ["drain", "n2", "--ignore-daemonsets"]
    try:
        cluster.stop_store()
        try:
            with pytest.raises(AssertionError, match="There are pending pods"):
                cluster.lab.kubectl(*drain, "--timeout=15s")
        finally:
            cluster.start_store()
        cluster.lab.kubectl(*drain, "--timeout=10m")
        assert advance(counters) == {2} and not cluster.vmm_pids("n2")
    finally:
        cluster.lab.kubectl("uncordon", "n2")
    cluster.wait_for(lambda: cluster.states()["n2"] == "open")


def test_a_rolling_upgrade_ends_no_sandbox_and_refuses_no_client(cluster):
    def pods():
        return [each for role in ("node", "front", "guard") for each in cluster.pods(role)]

    counters, vmms = counting_on_each_node(cluster), all_vmms(cluster)
    cluster.helm("upgrade", f"--set=image.tag={image.TAGS[1]}", "--reuse-values")
    with ThreadPoolExecutor(1) as thread:
        rollout = thread.submit(cluster.wait_for_rollout)
        address = ("127.0.0.1", cluster.port)
        while not wait([rollout], timeout=0.1).done:
            assert fetch(address, "api.e2b.localhost", cluster.ca, "/health", {})[0] == 204
        rollout.result()
    new = {f"{image.NAME}:{image.TAGS[1]}"}
    cluster.wait_for(lambda: {each["spec"]["containers"][0]["image"] for each in pods()} == new)
    assert advance(counters) == {2} and all_vmms(cluster) == vmms
    assert set(cluster.states().values()) == {"open"}


def test_an_outage_of_the_api_server_changes_nothing(cluster):
    counters, vmms = counting_on_each_node(cluster), all_vmms(cluster)
    complaints = cluster.logs().count("Cannot follow Kubernetes")
    kill_started(cluster.lab.api_server)
    try:
        cluster.wait_for(lambda: cluster.logs().count("Cannot follow Kubernetes") >= complaints + 2)
        assert advance(counters) == {2}
        Sandbox.create().kill()
    finally:
        cluster.lab.start_api_server()
    assert set(cluster.states().values()) == {"open"}
    cluster.wait_for(lambda: all_vmms(cluster) == vmms)


def test_a_node_may_touch_only_its_own_guard(cluster):
    pod = cluster.pods("node", "n1")[0]["metadata"]["name"]
    program = f"""
import asyncio
from e2b_compat.cluster.kubernetes_api import Api
asyncio.run(Api().call("DELETE", "pods/{RELEASE}-guard-n2", {{"dryRun": ["All"]}}))
"""
    with pytest.raises(AssertionError, match="only its own guard"):
        cluster.lab.kubectl("exec", pod, "--", "python", "-c", program)


@pytest.mark.parametrize("own_certificate", [False, True])
def test_the_service_monitor_can_scrape_each_front(cluster, own_certificate):
    def secret(reference):
        return base64.b64decode(
            lab.get("secret", reference["name"])["data"][reference["key"]]
        ).decode()

    lab, ca = cluster.lab, cluster.ca
    values = "serviceMonitor.enabled=true,serviceMonitor.existingSecret=metrics"
    if own_certificate:
        authority = certificates.make_ca("An operator")
        pem = certificates.issue_certificate(authority, "*.e2b.localhost", 3).decode()
        cluster.add_secret("tls", {"tls.crt": pem, "tls.key": pem})
        ca = certificates.public_part(authority)
        values += ",tls.existingSecret=tls,serviceMonitor.privateCA=true"
    cluster.add_secret("metrics", {"token": cluster.cli("keys", "metrics").strip(), "ca.crt": ca})
    lab.apply(MONITORS)
    lab.kubectl("wait", "--for=condition=Established", f"crd/{MONITORS['metadata']['name']}")
    cluster.helm("upgrade", "--reuse-values", f"--set={values}")
    try:
        cluster.wait_for_rollout()
        monitor = lab.get("servicemonitor", f"{RELEASE}-front")["spec"]
        (scrape,) = monitor["endpoints"]
        labels = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
        (found,) = lab.get("endpointslices", f"--selector={labels}")["items"]
        (port,) = (each["port"] for each in found["ports"] if each["name"] == scrape["port"])
        name, ca = scrape["tlsConfig"]["serverName"], secret(scrape["tlsConfig"]["ca"]["secret"])
        token = {"Authorization": f"Bearer {secret(scrape['authorization']['credentials'])}"}
        assert scrape["scheme"] == "https" and len(found["endpoints"]) == 2
        for each in found["endpoints"]:
            status, text = fetch((each["addresses"][0], port), name, ca, scrape["path"], token)
            assert status == 200 and "# TYPE " in text
    finally:
        lab.run("helm", "rollback", RELEASE)
        cluster.wait_for_rollout()
        cluster.wait_for_service()


def test_uninstalling_drains_nothing_and_leaves_only_the_key(cluster):
    counters, vmms, key = counting_on_each_node(cluster), all_vmms(cluster), cluster.api_key
    cluster.lab.kubectl("cordon", "n1")
    cluster.wait_for(lambda: cluster.states()["n1"] == "cordoned")
    cluster.logs()
    try:
        cluster.lab.run("helm", "uninstall", RELEASE)
        cluster.wait_for(lambda: not cluster.lab.get("pods")["items"], 90)
        assert not any(accepts(cluster.address(name), NODE_PORT) for name in cluster.nodes)
    finally:
        cluster.lab.kubectl("uncordon", "n1")
        cluster.install()
    assert cluster.api_key == key
    assert advance(counters) == {2} and all_vmms(cluster) == vmms
