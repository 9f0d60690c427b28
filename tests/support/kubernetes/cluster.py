"""The real chart, installed in the lab. It has the interface of tests.support.cluster.Cluster."""

import contextlib
import json
import os
import signal
import ssl
from pathlib import Path

import httpx

from engine.util import certificates
from engine.vm.machines import host_name
from tests.support import assets
from tests.support.cluster_base import DATABASE, ClusterBase
from tests.support.internet import PUBLIC_CA, RESOLVER
from tests.support.kubernetes import image, seaweed
from tests.support.kubernetes.lab import API_PORT, Lab, is_ready
from tests.support.kubernetes.machines import BRIDGE, HUB, run
from tests.support.postgres import Postgres
from tests.support.server import VMM, free_port
from tests.support.waiting import accepts, eventually

CHART, RELEASE = assets.REPOSITORY / "deploy/chart", "e2b-compat"
DATA, NODE_PORT, FRONT_PORT = Path("/var/lib/e2b-compat"), 7443, 8443
# Stands in for a cloud's load balancer. Names under .localhost lead to loopback.
BALANCER = """
table ip balancer {{
    chain in {{ type nat hook output priority -100; ip daddr 127.0.0.1 tcp dport {} dnat to {}:443; }}
    chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
}}
"""
NO_BALANCER = "table ip balancer\ndelete table ip balancer\n"


class KubernetesCluster(ClusterBase):
    nodes = ("n1", "n2")

    def __init__(self, home):
        self.home, self.port = home, free_port()
        self.domain = f"e2b.localhost:{self.port}"
        self.log_files, self.logged = {}, []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [each.close() for each in self.log_files.values()])
            self.lab = stack.enter_context(Lab(self.home, self.nodes))
            self.store = seaweed.Seaweed(self.lab.general)
            self.store.launch()
            self.postgres = stack.enter_context(Postgres(self.home / "postgres", HUB))
            for name in self.nodes:
                self.lend_images(name)
                trusted = self.home / name / DATA.relative_to("/var") / "public-ca.pem"
                trusted.write_text(certificates.public_part(PUBLIC_CA))  # The simulated internet's.
            self.store.wait()
            self.configure(self.postgres.new_database(DATABASE))
            stack.callback(run, "nft", "-f", "-", input=NO_BALANCER)
            self.install()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def lend_images(self, name):
        """Spare the node from building the guests' images, for which it has no network."""
        for shelf in ("packages", "parts", "template-base"):
            source, target = assets.CACHE / shelf, DATA / "cache" / shelf
            self.lab.machines[name].run("mount", "--mkdir", "--bind", "-o", "ro", source, target)

    def configure(self, database):
        for name, content in {"database": {"url": database}, "store": self.store.keys}.items():
            self.add_secret(name, content)
        place = f"s3://{seaweed.BUCKET}/{seaweed.PREFIX}"
        store = {"url": place, "endpoint": self.store.endpoint, "region": seaweed.REGION}
        small = {"requests": {"cpu": "10m"}}
        settings = {"vmm": VMM, "templates": ["base"], "pool_size": 0, "store_size_mib": 16384}
        # So that only the cluster's own rules keep guests away from its parts.
        settings |= {"egress_allow": ["10.0.0.0/8"], "egress_resolvers": [RESOLVER]}
        trust = {"name": "SSL_CERT_FILE", "value": str(DATA / "public-ca.pem")}
        values = {
            "domain": self.domain,
            "image": {"repository": image.NAME, "tag": image.TAGS[0], "pullPolicy": "Never"},
            "database": {"existingSecret": "database"},
            "objectStore": store | {"existingSecret": "store"},
            "settings": {"lease_s": 20},
            "node": {"settings": settings, "resources": small, "env": [trust]},
            "front": {"stopDelaySeconds": 3, "resources": small},
            "service": {"type": "ClusterIP"},
        }
        (self.home / "values.json").write_text(json.dumps(values))

    def install(self):
        self.helm("install")
        service = self.lab.get("service", f"{RELEASE}-front")["spec"]["clusterIP"]
        Path(f"/proc/sys/net/ipv4/conf/{BRIDGE}/route_localnet").write_text("1")
        run("nft", "-f", "-", input=NO_BALANCER + BALANCER.format(self.port, service))
        self.wait_for_rollout()
        client = json.loads(self.in_front("cat", DATA / "client.json"))
        self.api_key, self.operator_key, self.ca = map(
            client.get, ("api_key", "operator_key", "ca")
        )
        self.wait_for_service()

    def add_secret(self, name, content):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        self.lab.apply(secret | {"stringData": content})

    def helm(self, verb, *flags):
        self.logs()
        return self.lab.run("helm", verb, RELEASE, CHART, "-f", self.home / "values.json", *flags)

    def pods(self, component, node=None):
        found = self.lab.get("pods", f"--selector=app.kubernetes.io/component={component}")
        return [each for each in found["items"] if node in (None, each["spec"].get("nodeName"))]

    def wait_for(self, condition, timeout=180):
        try:
            return eventually(condition, timeout, interval=1)
        except AssertionError as error:
            events = self.lab.kubectl("events", "--types=Warning")
            raise AssertionError(f"{error}\n{events[-3000:]}\n{self.logs()[-6000:]}") from None

    def wait_for_rollout(self):
        def done():
            fronts, nodes = self.lab.get(f"deploy/{RELEASE}-front", f"ds/{RELEASE}-node")["items"]
            wanted = [
                (fronts, ("replicas", "updatedReplicas", "readyReplicas")),
                (nodes, ("updatedNumberScheduled", "numberReady")),
            ]
            self.logs()
            return all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"]
                and all(each["status"].get(name) == 2 for name in names)
                for each, names in wanted
            )

        self.wait_for(done, 600)
        self.wait_for(lambda: len(self.pods("front")) == 2)
        self.wait_for(lambda: sum(map(is_ready, self.pods("guard"))) == len(self.nodes))

    def wait_for_service(self):
        """Until the Service has dropped any dead front, some connections to it fail."""

        def works():
            trust = ssl.create_default_context(cadata=self.ca)
            url, closing = f"https://api.{self.domain}/health", {"Connection": "close"}
            client = httpx.Client(verify=trust, trust_env=False, headers=closing)
            with client, contextlib.suppress(httpx.TransportError):
                return all(client.get(url).status_code == 204 for _ in range(16))

        self.wait_for(works)

    def front_pods(self):
        def both():
            ready = [each for each in self.pods("front") if is_ready(each)]
            serving = [each for each in ready if accepts(each["status"]["podIP"], FRONT_PORT)]
            return len(serving) == 2 and serving

        return self.wait_for(both)

    def fronts(self):
        return [(each["status"]["podIP"], FRONT_PORT) for each in self.front_pods()]

    def in_front(self, *command):
        return self.lab.kubectl("exec", f"deploy/{RELEASE}-front", "--", *command)

    def read_operator_key(self):
        return json.loads(self.in_front("cat", DATA / "client.json"))["operator_key"]

    def cli(self, *arguments):
        return self.in_front("e2b-compat", *arguments)

    def kill_front(self, index):
        status = self.front_pods()[index]["status"]["containerStatuses"][0]
        container = status["containerID"].partition("://")[2]
        for pid in self.lab.general.pids(f"kubepods/**/{container}"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.wait_for(lambda: not self.lab.general.pids(f"kubepods/**/{container}"))
        self.wait_for_service()

    def address(self, node):
        return self.lab.machines[node].address

    def kill_node(self, name):
        self.lab.machines[name].kill()

    def start_node(self, name):
        self.lab.boot(self.lab.machines[name])
        self.lend_images(name)
        self.lab.join(self.lab.machines[name])
        self.wait_for(lambda: accepts(self.address(name), NODE_PORT), 300)

    def restart_node(self, name):
        self.logs()
        self.lab.kubectl("delete", "pod", self.pods("node", name)[0]["metadata"]["name"])
        self.wait_for(lambda: accepts(self.address(name), NODE_PORT), 300)

    def partition(self, name):
        self.lab.machines[name].set_cable("down")

    def heal(self, name):
        self.lab.machines[name].set_cable("up")

    def stop_store(self):
        self.store.kill()

    def start_store(self):
        self.store.launch()
        self.store.wait()

    def objects(self):
        return self.store.objects()

    def damage(self, key):
        self.store.damage(key)

    def vmm_pids(self, name):
        return self.lab.machines[name].pids(f"{host_name(DATA)}/*")

    def logs(self):
        """The text only grows. Files are kept open, since the kubelet deletes them with pods."""
        for path in self.home.glob(f"*/log/pods/*_{RELEASE}-*/*/*.log"):
            if path not in self.log_files:
                with contextlib.suppress(FileNotFoundError):
                    self.log_files[path] = path.open(errors="replace")
        for path, file in self.log_files.items():
            source = f"{path.relative_to(self.home).parts[0]} {path.parent.name}"
            self.logged += [f"{source}: {line.split(' ', 3)[-1]}" for line in file.readlines()]
        return "".join(self.logged)

    @property
    def forbidden(self):
        general = self.lab.general.address
        places = [(self.address(name), NODE_PORT) for name in self.nodes] + self.fronts()
        places += [(self.lab.get("service", "kubernetes")["spec"]["clusterIP"], 443)]
        return [*places, (HUB, self.postgres.port), (general, seaweed.PORT), (general, API_PORT)]
