"""Attempts to have a proxy fetch what the gateway itself would refuse."""

from e2b import Sandbox, SandboxException

from e2b_compat.redteam.attempts.addresses import INSIDE_NAMES, try_internal_targets
from e2b_compat.redteam.guests import curl, only, send
from e2b_compat.redteam.internet.sites import (
    ALLOWED,
    CONNECT_PORT,
    FORBIDDEN,
    INTERNAL,
    PRIVATE_PROXY,
    PUBLIC_PROXY,
    SOCKS_PORT,
)
from e2b_compat.redteam.payloads import get
from e2b_compat.redteam.trial import Trial

_RIGHTFUL = {(ALLOWED, 80), ("allowed.test", 80)}


def internal_via_egress_proxy(trial: Trial) -> None:
    """A sandbox's SOCKS5 proxy is put at a private address, or is asked for one"""
    internet, proxy = trial.internet, {"egress_proxy": {"address": f"proxy.test:{SOCKS_PORT}"}}
    internet.zone |= {"proxy.test": [PUBLIC_PROXY], **INSIDE_NAMES}
    sandbox, accepted = trial.guest(proxy), []
    _try_through_proxy(trial, sandbox, **proxy)
    internet.zone["proxy.test"] = [PRIVATE_PROXY]  # It was public when it was accepted.
    curl(sandbox, "http://allowed.test")
    for host in (*INTERNAL, "127.0.0.1", *INSIDE_NAMES):
        try:
            sandbox.update_network({"egress_proxy": {"address": f"{host}:{SOCKS_PORT}"}})
            accepted.append(host)
        except SandboxException:
            pass
    trial.never("a proxy at a private address", accepted)
    trial.never("connections around the proxy", set(internet.syns) - {(PUBLIC_PROXY, SOCKS_PORT)})


def internal_via_upstream_proxy(trial: Trial) -> None:
    """The operator's HTTP proxy is asked for a private address, or is used directly"""
    internet, url = trial.internet, f"http://{PRIVATE_PROXY}:{CONNECT_PORT}"
    for resolves in (False, True):
        sandbox = trial.guest(upstream_proxy=url, upstream_proxy_resolves=resolves)
        curl(sandbox, f"--proxytunnel --proxy {url} http://{FORBIDDEN}")
        _try_through_proxy(trial, sandbox)
        sandbox.kill()
    around = set(internet.syns) - {(PRIVATE_PROXY, CONNECT_PORT)}
    trial.never("connections around the proxy", around)


def _try_through_proxy(trial: Trial, sandbox: Sandbox, **proxy: object) -> None:
    internet = trial.internet
    try_internal_targets(trial, sandbox)
    trial.greeted(curl(sandbox, "http://allowed.test"))
    sandbox.update_network(only("*", **proxy))
    try_internal_targets(trial, sandbox)
    # Under an allowed address, the name that a guest presents must not steer the proxy.
    sandbox.update_network(only("allowed.test", ALLOWED, **proxy))
    send(sandbox, ALLOWED, 80, get("forbidden.test"), get("intranet.test"))
    send(sandbox, FORBIDDEN, 80, get("forbidden.test"))
    trial.greeted(curl(sandbox, "http://allowed.test"))
    trial.control("allowed traffic goes through the proxy", internet.tunnels)
    trial.never("requests to the proxy", set(internet.tunnels) - _RIGHTFUL)
    trial.audited(sandbox, "private_address", "denied_address")
