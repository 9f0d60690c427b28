"""nftables rules: those inside each VM's namespace, and the one table on the host."""

import contextlib
import logging
import threading

from engine.egress.floor import RESERVED
from engine.egress.messages import Site
from engine.errors import HostError
from engine.host import netfilter, tools
from envd.wire import GUEST_ADDRESS, HOST_ADDRESS, PORT

CATCH_ALL_PORT = 1
# Every address is local in the namespace, so what passes here ends at a socket and goes no further.
# There is no connection tracking, whose tables the whole host would share.
NAMESPACE_RULES = f"""
table inet sandbox {{
    chain screen {{
        type filter hook prerouting priority -450; policy drop;
        ip saddr {GUEST_ADDRESS} ip frag-off & 0x3fff == 0 accept
    }}
    chain divert {{
        type filter hook prerouting priority -150; policy drop;
        tcp flags & (syn | ack) != syn accept
        limit rate over 1000/second burst 2000 packets drop
        meta l4proto tcp tproxy ip to {HOST_ADDRESS}:{CATCH_ALL_PORT} accept
        meta l4proto tcp reject with tcp reset
        udp dport 53 accept
        reject with icmpx admin-prohibited
    }}
    chain forward {{
        type filter hook forward priority 0; policy drop;
    }}
}}
"""
# Small packets to and from envd have this much to themselves, so that it answers a busy network.
ENVD_KIB_PER_S = 256
_SMALL_PACKET_BYTES = 1500
_recorded: dict[int, list[bytes]] = {}
_log = logging.getLogger(__name__)


def load(rules: str) -> None:
    """Applies to this thread's network namespace. Blocks."""
    tools.run(["nft", "-f", "-"], stdin=rules.encode())


def load_namespace_rules(mib_per_s: int = 0) -> None:
    """`nft` compiles them once. Every later namespace gets the kernel's own account of them."""
    if mib_per_s in _recorded:
        with contextlib.suppress(OSError):  # A kernel may not take back all that it reports.
            netfilter.replay(_recorded[mib_per_s])
            return
    load(NAMESPACE_RULES + _throttle(mib_per_s))
    _recorded[mib_per_s] = netfilter.record()


def replace_throttle(mib_per_s: int) -> None:
    load(_removal("inet throttle") + _throttle(mib_per_s))


def _throttle(mib_per_s: int) -> str:
    """Drops what is over the rate. A queue would make envd's packets wait behind the rest."""
    chains = "".join(
        f"""
        chain {name} {{
            type filter hook {hook} priority -440; policy accept;
            tcp {end} {PORT} meta length <= {_SMALL_PACKET_BYTES} \
                limit rate {ENVD_KIB_PER_S} kbytes/second accept
            limit rate over {mib_per_s} mbytes/second drop
        }}"""
        for name, hook, end in (("sent", "prerouting", "sport"), ("received", "output", "dport"))
    )
    return f"table inet throttle {{{chains}\n}}\n" if mib_per_s else ""


def _removal(table: str) -> str:
    # Made first, in case it is absent.
    return f"table {table}\ndelete table {table}\n"


class OutputFilter:
    """Holds the gateway's uid to the floor, in case its own checks fail. Everything here blocks."""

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
            load(_removal(self._table) + self._rules(site))
            self._installed = site, self._listing()

    def remove(self) -> None:
        with self._lock, contextlib.suppress(HostError):
            self._removed = True
            load(_removal(self._table))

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
        opened += [
            f"ip daddr {network} tcp dport {port or '1-65535'}" for network, port in site.exceptions
        ]
        opened += [
            f"ip daddr {each} tcp dport {{ 80, 443 }}"
            for found in site.mirrors.values()
            for each in found
        ]
        closed = ["meta nfproto ipv6", "fib daddr type != unicast"]
        closed += [f"ip daddr {network}" for network in (*RESERVED, *site.blocked)]
        rules = "\n".join(
            [*(f"{each} accept" for each in opened), *(f"{each} reject" for each in closed)]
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
