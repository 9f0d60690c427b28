"""Parses the URL of a request that the gateway makes for a team."""

import contextlib
import re
from ipaddress import IPv4Address
from typing import NamedTuple

from engine.egress.names import canonical
from engine.errors import InvalidRequest

MAX_URL_CHARS = 2048
_URL = re.compile(
    r"(https?)://([^/?#:@\[\]]+(?::[0-9]{1,5})?)((?:[/?][!-\"$-~]*)?)(?:#[!-~]*)?",
    re.ASCII | re.IGNORECASE,
)


class Url(NamedTuple):
    tls: bool
    host: str  # A canonical name, or an IPv4 address.
    port: int
    target: str

    @property
    def authority(self) -> str:
        return self.host if self.port == (443 if self.tls else 80) else f"{self.host}:{self.port}"

    @property
    def is_address(self) -> bool:
        return canonical(self.host) is None


def parse_authority(text: str, default_port: int = 0) -> tuple[str, int] | None:
    """Parse `HOST[:PORT]` into a canonical name or an IPv4 address, and a port."""
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,5}))?", text)
    if match and 0 < (port := int(match[2] or default_port)) < 65536:
        with contextlib.suppress(ValueError):
            return canonical(match[1]) or str(IPv4Address(match[1])), port
    return None


def parse_url(text: str) -> Url:
    match = _URL.fullmatch(text) if len(text) <= MAX_URL_CHARS else None
    tls = bool(match and match[1].lower() == "https")
    if match and (place := parse_authority(match[2], 443 if tls else 80)):
        return Url(tls, *place, match[3] if match[3].startswith("/") else f"/{match[3]}")
    raise InvalidRequest(
        f"the URL must be http(s)://HOST[:PORT][/PATH], in at most {MAX_URL_CHARS} ASCII "
        "characters with no spaces and no user name; the host is a name or an IPv4 address"
    )
