"""The operator's HTTP proxy: its settings, and which destinations go through it. No I/O."""

import ipaddress
import re
import urllib.parse
from collections.abc import Sequence

from engine.config import UpstreamProxy
from engine.egress.floor import RESERVED, Networks
from engine.egress.messages import Site
from engine.egress.names import best_match, canonical
from engine.egress.urls import parse_authority
from engine.errors import InvalidRequest

STAND_IN = "198.18.0.1"  # What a guest is told for a name that only the proxy can resolve.
_URL = re.compile(r"(https?)://(?:([^\x00-\x1f\x7f]*)@)?([^/@]*)/?", re.ASCII | re.IGNORECASE)
_PORT = re.compile(r"(.*):([0-9]{1,5})")
_LOCAL_ENDINGS = {"localhost", "localdomain", "local", "internal", "svc", "arpa"}


def make_upstream_proxy(
    url: str, exceptions: Sequence[str] = (), *, resolves: bool = False
) -> UpstreamProxy:
    """Check the operator's settings. No error quotes `url`, which may hold a password."""
    match = _URL.fullmatch(url.strip())
    tls = bool(match and match[1].lower() == "https")
    if not (match and (place := parse_authority(match[3], 443 if tls else 80))):
        raise InvalidRequest("the proxy's URL must be http(s)://[USER:PASSWORD@]HOST[:PORT]")
    user, _, password = (match[2] or "").encode(errors="surrogateescape").partition(b":")
    credentials = urllib.parse.unquote_to_bytes(user + b":" + password) if match[2] else b""
    direct = tuple(each for entry in exceptions for each in _parse_exception(entry))
    return UpstreamProxy(*place, tls, credentials, direct, resolves)


def _parse_exception(entry: str) -> list[tuple[str, int | None]]:
    """Turn one entry of NO_PROXY into networks or patterns of names, each with its port."""
    if _is_ipv6(entry):
        return []  # The gateway dials no IPv6.
    match = _PORT.fullmatch(entry)
    text, port = (match[1], int(match[2])) if match else (entry, None)
    if port is None or 0 < port < 65536:
        if text == "*":
            return [("0.0.0.0/0", port), ("*", port)]
        if name := canonical(text):
            return [(name, port), (f"*.{name}", port)]
        if text.startswith((".", "*.")) and (name := canonical(text.partition(".")[2])):
            return [(f"*.{name}", port)]
        try:
            return [(str(ipaddress.IPv4Network(text, strict=False)), port)]
        except ValueError:
            pass
    raise InvalidRequest(f"{entry!r} is not a name, .name, address or CIDR block")


def _is_ipv6(entry: str) -> bool:
    try:
        ipaddress.IPv6Network(re.sub(r"^\[(.*)\](?::[0-9]+)?$", r"\1", entry), strict=False)
    except ValueError:
        return False
    return True


def is_local(name: str) -> bool:
    """Whether a proxy would take `name` for itself or one of its neighbours."""
    return "." not in name or name.rpartition(".")[2] in _LOCAL_ENDINGS


class Upstream:
    def __init__(self, proxy: UpstreamProxy, site: Site) -> None:
        self.proxy, self.addresses = proxy, site.proxy_addresses
        self._hosts_file = {*site.hosts_file_names, proxy.host}
        # A private address means something else to the proxy, such as its own loopback.
        networks: dict[int | None, list[str]] = {None: [*RESERVED, *site.blocked]}
        self._names: dict[int | None, list[str]] = {}
        for text, port in proxy.exceptions:
            (networks if "/" in text else self._names).setdefault(port, []).append(text)
        self._networks = {port: Networks(listed) for port, listed in networks.items()}

    def skips_address(self, address: str, port: int) -> bool:
        lists = filter(None, map(self._networks.get, (None, port)))
        return any(each.match(address) for each in lists)

    def skips_name(self, name: str, port: int) -> bool:
        lists = filter(None, map(self._names.get, (None, port)))
        return any("*" in each or best_match(name, each) for each in lists)

    def resolves(self, name: str, port: int) -> bool:
        """Whether the proxy may be asked for this name, in place of an address."""
        return self.proxy.resolves and not (
            is_local(name) or name in self._hosts_file or self.skips_name(name, port)
        )

    @property
    def needs_names(self) -> bool:
        return self.proxy.resolves or bool(self._names)
