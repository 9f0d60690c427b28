"""The nftables table on the host that keeps the gateway away from private addresses."""

import contextlib
import logging
import threading

from engine.egress.floor import RESERVED
from engine.egress.messages import Site
from engine.errors import HostError
from engine.host import netfilter, tools
from engine.host.firewall import load, removal

_log = logging.getLogger(__name__)


class OutputFilter:
    """Blocks the gateway's uid from forbidden addresses, in case the gateway's own checks fail.

    All calls here block.
    """

    def __init__(self, name: str, uid: int) -> None:
        self._table, self._uid = f"inet {name}", uid
        self._installed: tuple[Site, bytes] | None = None
        self._generation = b""
        self._lock = threading.Lock()
        self._removed = False

    def ensure(self, site: Site) -> None:
        with self._lock:
            if self._removed:
                return
            if self._installed and self._installed[0] == site:
                generation = netfilter.generation()
                if generation == self._generation or self._listing() == self._installed[1]:
                    self._generation = generation
                    return
                _log.warning("The egress filter was removed or changed, and is installed again")
            load(removal(self._table) + self._rules(site))
            self._installed = site, self._listing()

    def remove(self) -> None:
        with self._lock, contextlib.suppress(HostError):
            self._removed = True
            load(removal(self._table))

    def _listing(self) -> bytes:
        try:
            return tools.run(["nft", "list", "table", *self._table.split()])
        except HostError:
            return b""

    def _rules(self, site: Site) -> str:
        opened = [
            f"{'ip6' if ':' in each else 'ip'} daddr {each} meta l4proto {{ tcp, udp }} th dport 53"
            for each in site.resolvers
        ]
        for network, port in site.exceptions:
            ports = port or "1-65535"
            opened += [f"ip daddr {network} {kind} dport {ports}" for kind in ("tcp", "udp")]
            opened += [] if port else [f"ip daddr {network} icmp type echo-request"]
        opened += [
            f"ip daddr {each} tcp dport {{ 80, 443 }}"
            for found in site.mirrors.values()
            for each in found
        ]
        closed = ["meta nfproto ipv6", "fib daddr type != unicast"]
        closed += [f"ip daddr {network}" for network in (*RESERVED, *site.blocked)]
        proxy = [
            f"ip daddr {each} tcp dport {site.proxy.port}"
            for each in (*site.proxy_addresses, *site.former_proxy_addresses)
            if site.proxy
        ]
        rules = "\n".join(
            [
                *(f"{each} accept" for each in proxy),
                *(f"ip daddr {address} th dport {port} reject" for address, port in site.closed),
                *(f"{each} accept" for each in opened),
                *(f"{each} reject" for each in closed),
            ]
        )
        return f"""
            table {self._table} {{
                chain gateway {{
                    {rules}
                }}
                chain output {{
                    type filter hook output priority -150; policy accept;
                    meta skuid {self._uid} jump gateway
                }}
            }}
        """
