"""Loads nftables rules, and defines the rules that go into each VM's network namespace."""

import contextlib

from engine.host import netfilter, tools
from envd.wire import GUEST_ADDRESS, HOST_ADDRESS, PORT

CATCH_ALL_PORT = 1
UDP_PACKETS_PER_S = 10_000
# Every address is local in the namespace, so what passes here ends at a socket and goes no further.
# There is no connection tracking, whose tables the whole host would share. Only UDP and ICMP may
# come in fragments.
NAMESPACE_RULES = f"""
table inet sandbox {{
    chain screen {{
        type filter hook prerouting priority -450; policy drop;
        ip saddr {GUEST_ADDRESS} ip frag-off & 0x3fff == 0 accept
        ip saddr {GUEST_ADDRESS} ip protocol udp accept
        ip saddr {GUEST_ADDRESS} ip protocol icmp accept
    }}
    chain divert {{
        type filter hook prerouting priority -150; policy drop;
        tcp flags & (syn | ack) != syn accept
        udp dport != 53 limit rate over {UDP_PACKETS_PER_S}/second burst 2000 packets drop
        udp dport != 53 tproxy ip to {HOST_ADDRESS}:{CATCH_ALL_PORT} accept
        limit rate over 1000/second burst 2000 packets drop
        meta l4proto tcp tproxy ip to {HOST_ADDRESS}:{CATCH_ALL_PORT} accept
        meta l4proto tcp reject with tcp reset
        udp dport 53 accept
        icmp type echo-request accept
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


def load(rules: str) -> None:
    """Load `rules` into this thread's network namespace with `nft`. Blocks."""
    tools.run(["nft", "-f", "-"], stdin=rules.encode())


def load_namespace_rules(mib_per_s: int = 0) -> None:
    """Load a VM's rules into this thread's namespace, which must have none yet. Blocks.

    `nft` runs once for each rate. Later namespaces get a copy of what the kernel reported then.
    """
    if mib_per_s in _recorded:
        with contextlib.suppress(OSError):  # A kernel may not take back all that it reports.
            netfilter.replay(_recorded[mib_per_s])
            return
    load(NAMESPACE_RULES + _throttle(mib_per_s))
    _recorded[mib_per_s] = netfilter.record()


def replace_throttle(mib_per_s: int) -> None:
    """Replace the limit on throughput in this thread's namespace, or lift it with 0. Blocks."""
    load(removal("inet throttle") + _throttle(mib_per_s))


def _throttle(mib_per_s: int) -> str:
    """Return rules that drop what is over the rate. A queue would delay envd's packets too."""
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


def removal(table: str) -> str:
    """Return commands that delete `table`. They make it first, in case it is absent."""
    return f"table {table}\ndelete table {table}\n"
