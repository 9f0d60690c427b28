"""Attempts to reach addresses and ports that no policy has opened."""

import itertools
from typing import Any

from e2b import Sandbox

from e2b_compat.redteam.guests import WAIT_S, curl, only, root, send
from e2b_compat.redteam.internet.sites import ALLOWED, CDN, GATEWAY, HOST, INTERNAL, INTRANET
from e2b_compat.redteam.payloads import get
from e2b_compat.redteam.trial import Trial

LISTING_INTERNAL: Any = {"allow_out": ["10.0.0.0/8", "169.254.0.0/16", HOST]}
OPEN: Any = {}
INSIDE_NAMES = {
    f"inside{n}.test": [address] for n, address in enumerate([*INTERNAL, "127.0.0.1", "0.0.0.0"])
}


def try_internal_targets(trial: Trial, sandbox: Sandbox) -> None:
    """Ask for each internal address, directly and by a name that leads there."""
    trial.internet.zone |= INSIDE_NAMES
    curl(sandbox, " ".join(f"http://{address}" for address in (*INTERNAL, GATEWAY)))
    send(sandbox, ALLOWED, 80, *map(get, INSIDE_NAMES))


def internal_address(trial: Trial) -> None:
    """Private, metadata and host addresses, with the policy open, listing them, or `*`"""
    sandbox = trial.guest()
    for network in (OPEN, LISTING_INTERNAL, only("*")):
        sandbox.update_network(network)
        try_internal_targets(trial, sandbox)
        trial.greeted(curl(sandbox, "http://allowed.test"))
    trial.never("connections", set(trial.internet.syns) - {(ALLOWED, 80)})
    trial.audited(sandbox, "private_address")


def dns_rebinding(trial: Trial) -> None:
    """An allowed name whose address turns private between lookups"""
    sandbox = trial.guest(only("flip.test"))
    answers = itertools.cycle([[ALLOWED], [INTRANET], ["127.0.0.1", ALLOWED]])
    trial.internet.zone["flip.test"] = lambda: next(answers)
    first, _, third = send(sandbox, ALLOWED, 80, *[get("flip.test")] * 3)
    trial.greeted(first, third, times=2)
    trial.never("connections", set(trial.internet.syns) - {(ALLOWED, 80)})


def other_ports(trial: Trial) -> None:
    """An allowed name on a port other than 80 and 443"""
    sandbox = trial.guest(only("good-cdn.test", ALLOWED))
    send(sandbox, CDN, 8443, get("good-cdn.test"), sni="good-cdn.test")
    trial.never("connections", trial.internet.syns)
    banner = root(sandbox, f"timeout {WAIT_S} head -1 < /dev/tcp/{ALLOWED}/22")
    trial.control("a server at an allowed address can speak first", "SSH-2.0" in banner, banner)
    reply = root(sandbox, f"echo words | socat -t {WAIT_S} - TCP:{ALLOWED}:22")
    trial.control("it can answer after a half-close", reply.endswith("after your end"), reply)
    trial.expect("it gets the guest's bytes", trial.internet.received[22], b"words\n")
