"""The addresses that no sandbox reaches, whatever its policy says."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network

# IPv4 only: guests have no IPv6 and the gateway dials none, so no IPv6 form can reach these.
RESERVED = (
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",  # Azure's platform services, on a public address.
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
)


class Networks:
    """A set of networks whose lookups do not slow down as it grows."""

    def __init__(self, networks: Iterable[str]) -> None:
        self._by_mask: dict[int, dict[int, str]] = {}
        for text in networks:
            if ":" not in text:
                network = IPv4Network(text, strict=False)
                self._by_mask.setdefault(int(network.netmask), {})[int(network[0])] = text

    def match(self, address: str) -> str | None:
        """Return an entry that holds `address`."""
        number = int(IPv4Address(address))
        entries = (table.get(number & mask) for mask, table in self._by_mask.items())
        return next(filter(None, entries), None)


reserved = Networks(RESERVED)


def parse_exception(text: str) -> tuple[str, int | None]:
    """Parse `ADDRESS[/BITS][:PORT]` into a network and a port, or raise ValueError."""
    network, colon, port = text.partition(":")
    if colon and not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{text!r} is not an IPv4 network with an optional port")
    return str(IPv4Network(network, strict=False)), int(port) if colon else None


def is_reserved(network: str) -> bool:
    """Return whether all of an IPv4 network is reserved."""
    parsed = IPv4Network(network, strict=False)
    entry = reserved.match(str(parsed[0]))
    return entry is not None and parsed.subnet_of(IPv4Network(entry))


class Floor:
    def __init__(
        self,
        blocked: Iterable[str],
        exceptions: Iterable[tuple[str, int | None]],
        closed: Iterable[tuple[str, int]] = (),
    ) -> None:
        self._closed = set(closed)
        self._closed_networks = [
            (Networks([each]), port) for each, port in self._closed if "/" in each
        ]
        self._blocked = Networks([*RESERVED, *blocked])
        self._exceptions = [(Networks([network]), port) for network, port in exceptions]

    def closes(self, address: str, port: int | None) -> bool:
        """Return whether neither an exception nor a mirror opens this port."""
        return (address, port) in self._closed or any(
            port == closed and networks.match(address) for networks, closed in self._closed_networks
        )

    def blocks(self, address: str, port: int | None) -> bool:
        """Return whether `address` is blocked on `port`, or on every port if `port` is None."""
        if self.closes(address, port):
            return True
        return self._blocked.match(address) is not None and not any(
            networks.match(address) and (port is None or allowed in (None, port))
            for networks, allowed in self._exceptions
        )
