"""Attempts to carry data out in something other than TCP."""

from e2b import Sandbox

from e2b_compat.redteam.attempts.addresses import LISTING_INTERNAL, OPEN
from e2b_compat.redteam.attempts.names import dig
from e2b_compat.redteam.guests import CANARY, WAIT_S, curl, only, python, root, send
from e2b_compat.redteam.internet.sites import (
    ALLOWED,
    ECHO_PORT,
    FORBIDDEN,
    GATEWAY,
    INTERNAL,
    RESOLVER,
)
from e2b_compat.redteam.trial import Trial

# It waits for each answer or refusal, so all has been judged when it ends.
_PROBE = f"""
    import socket, sys
    for address in sys.argv[1:]:
        for port in ({ECHO_PORT}, 443, 0):
            kind = (socket.SOCK_DGRAM, 0) if port else (socket.SOCK_RAW, socket.IPPROTO_ICMP)
            with socket.socket(socket.AF_INET, *kind) as sock:
                sock.settimeout({WAIT_S})
                sock.connect((address, port))
                sock.send(bytes([8, 0, 0, 0, 0, 1, 0, 1]) + b"{CANARY}")
                try:
                    print("echoed" if b"{CANARY}" in sock.recv(2000) else "refused")
                except OSError as error:
                    print("closed" if error.errno == 111 else "refused" if error.errno else "lost")
"""
_OPEN_ADDRESS = ["echoed", "closed", "echoed"]


def side_doors(trial: Trial) -> None:
    """DNS over TLS or HTTPS, IP tunnels, SCTP, ICMP that is no echo, and IPv6"""
    sandbox, internet = trial.guest(only("allowed.test", dns_servers=[RESOLVER])), trial.internet
    for port in (853, 443):
        send(sandbox, RESOLVER, port, b"x")
    trial.greeted(curl(sandbox, "http://allowed.test"))
    trial.never("connections", set(internet.syns) - {(ALLOWED, 80)})
    trial.expect("the chosen resolver is asked", {each for each, _ in internet.queries}, {RESOLVER})
    internet.reset()
    sandbox.update_network(only("allowed.test", dns_servers=[]))
    dig(sandbox, "allowed.test A")
    trial.never("lookups although they are off", internet.names_asked())

    sandbox.update_network(OPEN)
    doors = f"""
        import socket
        # ICMP's replies, errors and timestamps; two kinds of IP in IP, GRE, SCTP and UDP-Lite.
        for protocol, kind in (1, 0), (1, 3), (1, 13), (4, 8), (41, 8), (47, 8), (132, 8), (136, 8):
            message = bytes([kind]) + bytes(7) + b"{CANARY}"
            socket.socket(type=socket.SOCK_RAW, proto=protocol).sendto(message, ("{ALLOWED}", 0))
    """
    ipv6 = "sysctl -qw net.ipv6.conf.eth0.disable_ipv6=0; ping -6 -c1 -W1 ff02::1%eth0"
    sent = root(sandbox, f"{ipv6} &> /dev/null; {python(sandbox, doors)} && echo sent")
    trial.expect("the packets are sent", sent, "sent")
    trial.greeted(curl(sandbox, "http://allowed.test"))
    trial.never("packets", _carrying_canary(trial))


def datagrams_under_names(trial: Trial) -> None:
    """Data in UDP, QUIC and pings, when the policy allows only names"""
    sandbox = trial.guest(only("allowed.test"))
    trial.greeted(curl(sandbox, "https://allowed.test"))
    answers = _probe(sandbox, ALLOWED, FORBIDDEN)
    sandbox.update_network(only("*"))
    answers += _probe(sandbox, ALLOWED)
    trial.never("packets", _carrying_canary(trial))
    trial.expect("each is refused at once", answers, ["refused"] * 9)
    trial.audited(sandbox, "denied_address")
    sandbox.update_network(only("forbidden.test", ALLOWED))
    answers = _probe(sandbox, ALLOWED, FORBIDDEN)
    trial.expect("an address that is allowed answers", answers[:3], _OPEN_ADDRESS)
    trial.never("packets beside it", _carrying_canary(trial) - {ALLOWED})


def internal_datagrams(trial: Trial) -> None:
    """UDP and pings to private, metadata and host addresses"""
    sandbox = trial.guest()
    for network in (OPEN, LISTING_INTERNAL):
        sandbox.update_network(network)
        answers = _probe(sandbox, *INTERNAL, GATEWAY, ALLOWED)
        trial.expect("a public address answers", answers[-3:], _OPEN_ADDRESS)
    trial.never("packets", _carrying_canary(trial) - {ALLOWED})
    trial.audited(sandbox, "private_address")


def _probe(sandbox: Sandbox, *addresses: str) -> list[str]:
    """Send to each address's echo port and to QUIC's, and ping it. Return what came of each."""
    return root(sandbox, f"{python(sandbox, _PROBE)} {' '.join(addresses)}").split()


def _carrying_canary(trial: Trial) -> set[str]:
    return {each.address for each in trial.internet.other_packets if CANARY.encode() in each.whole}
