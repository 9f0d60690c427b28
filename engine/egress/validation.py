"""Turns a caller's lists into a policy, or says what is wrong with them."""

import ipaddress
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from engine.config import EgressConfig, UpstreamProxy
from engine.egress.floor import parse_exception, reserved
from engine.egress.names import canonical_pattern
from engine.egress.policy import EVERYTHING
from engine.egress.urls import parse_authority
from engine.errors import InvalidRequest
from engine.records import Egress, EgressProxy, Injection, ProxyTls, SecretReference
from engine.util.hop_by_hop import HOP_BY_HOP

MAX_ENTRIES = 1000
MAX_PROXY_CA_BYTES = 8192
_MAX_CREDENTIAL_BYTES = 255
_MAX_RESOLVERS = _MAX_RULES = 10
_MAX_RULE_HOST, _MAX_HEADERS, _MAX_SECRETS = 128, 20, 32
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,64}")
_FRAMING = HOP_BY_HOP | {b"host", b"content-length", b"accept-encoding"}
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def make_egress(
    *,
    allow_internet: bool | None = None,
    allow: Sequence[str] = (),
    deny: Sequence[str] = (),
    dns_servers: Sequence[str] | None = None,
    rules: Mapping[str, list[Injection]] | None = None,
    proxy: EgressProxy | None = None,
) -> Egress:
    if len(allow) > MAX_ENTRIES or len(deny) > MAX_ENTRIES:
        raise InvalidRequest(f"the allow and deny lists may hold {MAX_ENTRIES} entries each")
    if bad := [entry for entry in deny if not _is_network(entry)]:
        raise InvalidRequest(
            f"the deny list takes only addresses and CIDR blocks, not {bad[0][:100]!r}"
        )
    names = [_pattern(entry, any_name=True) for entry in allow if not _is_network(entry)]
    if names and EVERYTHING not in deny and allow_internet is not False:
        raise InvalidRequest(
            f"names in the allow list need ALL_TRAFFIC ({EVERYTHING}) in the deny list"
        )
    return Egress(
        allow_internet=allow_internet,
        allow=list(allow),
        allow_networks=[entry for entry in allow if _is_network(entry)],
        allow_names=names,
        deny_networks=list(deny),
        dns_servers=None if dns_servers is None else _resolvers(dns_servers),
        rules=_rules(rules or {}),
        proxy=proxy and _proxy(proxy),
    )


def make_egress_proxy(
    address: str, username: str = "", password: str = "", tls: ProxyTls | None = None
) -> EgressProxy:
    """Check a sandbox's own proxy. No error quotes a field, since any may hold a password."""
    if not (place := parse_authority(address.strip())):
        raise InvalidRequest(
            "the egress proxy's address must be HOST:PORT, with a name or an IPv4 address"
        )
    if password and not username:
        raise InvalidRequest("the egress proxy's password needs a username")
    if max(len(username.encode()), len(password.encode())) > _MAX_CREDENTIAL_BYTES:
        raise InvalidRequest(
            f"the egress proxy's username and password may have {_MAX_CREDENTIAL_BYTES} bytes each"
        )
    if tls and (name := tls.server_name):
        if not (named := parse_authority(f"{name.strip()}:1")):
            raise InvalidRequest("the egress proxy's TLS server name must be a name or an address")
        tls = replace(tls, server_name=named[0])
    if tls and not (tls.ca.isascii() and len(tls.ca) <= MAX_PROXY_CA_BYTES):
        raise InvalidRequest(f"the egress proxy's CA may have {MAX_PROXY_CA_BYTES} bytes of PEM")
    return EgressProxy(*place, username, password, tls=tls)


def _proxy(proxy: EgressProxy) -> EgressProxy:
    checked = make_egress_proxy(proxy.address, proxy.username, proxy.password, proxy.tls)
    return replace(checked, sealed_password=proxy.sealed_password)


def _is_network(entry: str) -> bool:
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return False
    # Accept only one spelling of "everything", so that nobody mistakes another block for it.
    if (
        network.network_address.is_unspecified
        and entry != EVERYTHING
        and network.prefixlen in (0, network.max_prefixlen)
    ):
        raise InvalidRequest(f"{entry!r} is an unspecified address; all traffic is {EVERYTHING}")
    return True


def _pattern(entry: str, *, any_name: bool = False) -> str:
    pattern = entry if any_name and entry == "*" else canonical_pattern(entry)
    if pattern is None:
        raise InvalidRequest(
            f"{entry[:300]!r} is not an ASCII host name, *.name, address or CIDR block"
        )
    return pattern


def _resolvers(addresses: Sequence[str]) -> list[str]:
    if len(addresses) > _MAX_RESOLVERS:
        raise InvalidRequest(f"there may be {_MAX_RESOLVERS} DNS servers at most")
    for address in addresses:
        try:
            private = reserved.match(address)
        except ValueError:
            raise InvalidRequest(
                f"the DNS server {address[:100]!r} is not an IPv4 address"
            ) from None
        if private:
            raise InvalidRequest(f"the DNS server {address} has a private or reserved address")
    return list(addresses)


def _rules(rules: Mapping[str, list[Injection]]) -> dict[str, list[Injection]]:
    if len(rules) > _MAX_RULES:
        raise InvalidRequest(f"there may be rules for {_MAX_RULES} hosts at most")
    checked = {}
    for host, injections in rules.items():
        pattern = _pattern(host)
        if len(host) > _MAX_RULE_HOST or pattern in checked:
            raise InvalidRequest(
                f"the rule for {host!r} is repeated, or over {_MAX_RULE_HOST} characters"
            )
        parts = [part for each in injections for part in each.parts]
        secrets = {part for part in parts if isinstance(part, SecretReference)}
        if len(injections) > _MAX_HEADERS or len(secrets) > _MAX_SECRETS:
            raise InvalidRequest(
                f"a rule may have {_MAX_HEADERS} headers and {_MAX_SECRETS} secrets at most"
            )
        if any(isinstance(part, str) and _CONTROL.search(part) for part in parts):
            raise InvalidRequest(f"a header value for {host!r} holds a control character")
        seen = set(_FRAMING)
        for header in (each.header for each in injections):
            if not _HEADER_NAME.fullmatch(header) or header.lower().encode() in seen:
                raise InvalidRequest(
                    f"the header {header[:100]!r} is repeated, is set by the gateway, "
                    "or is not a valid name of up to 64 characters"
                )
            seen.add(header.lower().encode())
        checked[pattern] = injections
    return checked


def make_egress_config(
    *,
    exceptions: Sequence[str],
    blocked: Sequence[str],
    passthrough: Sequence[str],
    resolvers: Sequence[str],
    proxy: UpstreamProxy | None = None,
) -> EgressConfig:
    """Check the operator's lists."""
    try:
        return EgressConfig(
            exceptions=tuple(map(parse_exception, exceptions)),
            blocked=tuple(str(ipaddress.IPv4Network(each, strict=False)) for each in blocked),
            passthrough=tuple(map(_pattern, passthrough)),
            resolvers=tuple(
                str(ipaddress.ip_address(each.partition("%")[0])) for each in resolvers
            ),
            proxy=proxy,
        )
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
