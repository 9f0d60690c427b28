"""Lets a cluster's nodes reach the simulated internet, through the test's own namespace."""

import contextlib
import json

from tests.support.cluster import run
from tests.support.egress import CANARY, curl, injecting
from tests.support.internet import ALLOWED, RESOLVER

_MASQUERADE = """table ip uplink {
    chain out { type nat hook postrouting priority 100; oifname uplink masquerade; }
}"""


@contextlib.contextmanager
def open_to_nodes(simulation):
    simulation.reset()
    run("nft", "-f", "-", input=_MASQUERADE)
    try:
        yield simulation
    finally:
        run("nft", "delete table ip uplink")


def sending_secret(name):
    """Return a sandbox's network options, with which `sent_secret` works."""
    return {"rules": injecting(f"${{e2b.secrets.{name}}}", "api.test"), "dns_servers": [RESOLVER]}


def sent_secret(internet, sandbox):
    """Return the secret that a site gets from the sandbox, or else what the sandbox is told."""
    before, said = len(internet.requests), curl(sandbox, "https://api.test")
    sent = (key for each in internet.requests[before:] for key in each.header("x-key"))
    return next(sent, said)


def add_webhook(server, *kinds):
    events = [f"sandbox.lifecycle.{each}" for each in kinds]
    body = {"name": "hook", "url": f"http://{ALLOWED}/hook", "events": events}
    made = server.request("POST", "/events/webhooks", json=body | {"signatureSecret": CANARY})
    return made.raise_for_status().json()["id"]


def delivered(internet, sandbox):
    events = (json.loads(each.body) for each in internet.requests if each.path == "/hook")
    own = (each for each in events if each["sandbox_id"] == sandbox.sandbox_id)
    return [each["type"].removeprefix("sandbox.lifecycle.") for each in own]
