"""What the tests do with a cluster, whether Kubernetes runs it or plain namespaces do."""

import json
import os

import httpx
from e2b import Sandbox

from tests.support.server import trusting
from tests.support.waiting import PATIENCE, eventually

DATABASE = "cluster"
SLOW = {"request_timeout": 180 * PATIENCE}  # A node may have to fetch a template first.


class ClusterBase:
    """A subclass has `domain`, `api_key`, `postgres`, `nodes`, `fronts`, `cli` and more."""

    def request(self, method, path, *, front=None, key=None, host="api", headers=(), **options):
        """A raw request, through the front with that index, or else to the cluster's domain."""
        name = f"{host}.{self.domain}"
        place = name if front is None else "{}:{}".format(*self.fronts()[front])
        headers = {"Host": name, "X-API-Key": key or self.api_key, **dict(headers)}
        server_name = {"sni_hostname": name.partition(":")[0]}
        with httpx.Client(verify=trusting(), timeout=300, trust_env=False) as client:
            url = f"https://{place}{path}"
            return client.request(method, url, headers=headers, extensions=server_name, **options)

    def get(self, path, **options):
        response = self.request("GET", path, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def operator(self, *arguments):
        return json.loads(self.cli(*arguments, "--json"))

    def sql(self, query, *values):
        return self.postgres.query(query, *values, database=DATABASE)

    def states(self):
        """Return each node's state, as the operator's list has it."""
        return {each["name"]: each["state"] for each in self.admin("GET", "/nodes").json()}

    def admin(self, method, path, **options):
        if not hasattr(self, "operator_key"):
            self.operator_key = self.read_operator_key()
        return self.request(method, f"/operator{path}", key=self.operator_key, **options)

    def open_only(self, *names):
        """Cordon the other nodes, so that whatever starts next starts on one of these."""
        wanted = {name: "open" if name in names else "cordoned" for name in self.nodes}
        for name, wish in wanted.items():
            self.admin("PATCH", f"/nodes/{name}", json={"wish": wish}).raise_for_status()
        eventually(lambda: self.states() == wanted, 240, interval=0.2)

    def other(self, name):
        return next(each for each in self.nodes if each != name)

    def create_on(self, name, *arguments, **options):
        self.open_only(name)
        return Sandbox.create(*arguments, **{"timeout": 3600, **SLOW, **options})

    def node_of(self, sandbox):
        """Return the node whose lease the running sandbox has, or None."""
        sql = """SELECT name FROM sandboxes JOIN leases ON lease = leases.id
            JOIN nodes ON nodes.id = leases.node WHERE sandboxes.id = $1 AND state = 'running'"""
        return next((name for (name,) in self.sql(sql, sandbox.sandbox_id)), None)

    def await_upload(self, sandbox):
        """Wait until a paused sandbox is in the object store, and no node holds it."""
        sql = """SELECT FROM sandboxes JOIN checkpoints ON checkpoints.id = checkpoint_id
            WHERE sandboxes.id = $1 AND state = 'paused' AND lease IS NULL"""
        eventually(lambda: self.sql(sql, sandbox.sandbox_id), 120, interval=0.2)

    def listed(self, **options):
        return {each["sandboxID"]: each["state"] for each in self.get("/v2/sandboxes", **options)}

    def use(self, monkeypatch):
        """Point the SDK here for one test, which must leave nothing behind and log no bug."""
        logged_before = len(self.logs())
        monkeypatch.setenv("E2B_DOMAIN", self.domain)
        monkeypatch.setenv("E2B_API_KEY", self.api_key)
        yield self
        try:
            self.clear()
            self.assert_consistent()
        finally:
            print(log := self.logs()[logged_before:])
        assert "Traceback" not in log

    def clear(self):
        self.open_only(*self.nodes)
        for team in self.admin("GET", "/teams").json():
            if team["name"] != "default":
                self.admin("DELETE", f"/teams/{team['name']}?force=true").raise_for_status()

        def kill_all():
            for sandbox_id in (found := self.listed()):
                self.request("DELETE", f"/sandboxes/{sandbox_id}")
            return not found

        eventually(kill_all, 120)
        paths = [f"/secrets/{each['secretID']}" for each in self.get("/secrets")]
        paths += [f"/events/webhooks/{each['id']}" for each in self.get("/events/webhooks")]
        paths += [f"/templates/{each['templateID']}" for each in self.get("/templates")]
        for snapshot in self.get("/snapshots"):
            paths.append("/templates/" + snapshot["snapshotID"].replace("/", "%2F"))
        for path in paths:
            self.request("DELETE", path)

    def disagreement(self):
        """Return each node's running sandboxes and VMMs, unless all of those agree."""
        sql = """SELECT name, count(*) FROM sandboxes LEFT JOIN leases ON lease = leases.id
            LEFT JOIN nodes ON nodes.id = leases.node WHERE state <> 'paused' OR lease IS NOT NULL
            GROUP BY name"""
        recorded = dict(self.sql(sql))
        running = {name: count for name in self.nodes if (count := len(self.vmm_pids(name)))}
        return recorded != running and {"records": recorded, "VMMs": running}

    def assert_consistent(self):
        try:
            eventually(lambda: not self.disagreement(), 120, interval=0.2)
        except AssertionError:
            raise AssertionError(str(self.disagreement())) from None


def trust_too(ca):
    """The SDK reads its trust once, so call this before its first use."""
    with open(os.environ["SSL_CERT_FILE"], "a") as bundle:
        bundle.write(ca)
