"""Reads what the gateway needs to know about the host. All calls here block."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Collection, Sequence
from pathlib import Path

from engine.config import EgressConfig
from engine.egress.floor import Networks
from engine.egress.messages import Site
from engine.egress.names import canonical

_LOCAL_ROUTE = re.compile(r"\|-- ([0-9.]+)\n(?: +/.*\n)*? +/([0-9]+) host LOCAL")


def survey(
    config: EgressConfig,
    mirrors: dict[str, list[str]],
    closed: Collection[tuple[str, int]] = (),
    proxy_addresses: Sequence[str] = (),
    former_proxy_addresses: Sequence[str] = (),
) -> Site:
    own, proxy = _host_addresses(), config.proxy
    if proxy:
        places = {*proxy_addresses, *former_proxy_addresses}
        if any(map(Networks(own).match, places)):  # It may listen on all of the host's addresses.
            places |= {*own, "0.0.0.0/8"}
        closed = {*closed, *((each, proxy.port) for each in places)}
    return Site(
        resolvers=list(config.resolvers) or _host_resolvers(),
        blocked=sorted({*config.blocked, *own, *(each for each, _ in closed)}),
        closed=sorted(closed),
        exceptions=list(config.exceptions),
        mirrors=mirrors,
        passthrough=list(config.passthrough),
        proxy=proxy,
        proxy_addresses=list(proxy_addresses),
        former_proxy_addresses=list(former_proxy_addresses),
        hosts_file_names=_hosts_file_names() if proxy and proxy.resolves else [],
    )


def resolve_on_host(name: str) -> list[str]:
    """Resolve `name` to IPv4 addresses as the host's own programs would, /etc/hosts included."""
    try:
        found = socket.getaddrinfo(name, None, socket.AF_INET, socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted({str(each[4][0]) for each in found})


def _host_addresses() -> list[str]:
    table = Path("/proc/self/net/fib_trie").read_text()
    return [f"{address}/{bits}" for address, bits in _LOCAL_ROUTE.findall(table)]


def _hosts_file_names() -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        words = re.sub("#.*", "", Path("/etc/hosts").read_text(errors="replace")).split()
        return sorted({name for name in map(canonical, words) if name})
    return []


def _host_resolvers() -> list[str]:
    found = []
    with contextlib.suppress(FileNotFoundError):
        text = Path("/etc/resolv.conf").read_text(errors="replace")
        for address in re.findall(r"^nameserver\s+([0-9a-fA-F.:]+)\s*$", text, re.MULTILINE):
            with contextlib.suppress(ValueError):
                found.append(str(ipaddress.ip_address(address)))
    return found or ["127.0.0.1"]
