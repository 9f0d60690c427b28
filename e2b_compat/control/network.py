"""Converts the API's `network` options to the engine's types, and back."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, field

from e2b_compat.control.egress_proxy import ProxyOptions, proxy_view
from e2b_compat.http.errors import ApiError, Unsupported
from engine import (
    RANDOM_HANDLE_PREFIX,
    Egress,
    EgressProxy,
    Ingress,
    Injection,
    Options,
    SecretReference,
    make_egress,
    wire,
)

_HOST_MASK = re.compile(r"(?:[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::[0-9]{1,5})?")
_SECRET, _IDENTITY = "${e2b.secrets.", "${e2b.identity."
_HANDLE = re.compile(r"((?:v2\.)?[A-Za-z0-9_-]{1,128})\}(.*)", re.DOTALL)
_Ports = Annotated[list[Annotated[int, Meta(ge=1, le=65535)]], Meta(max_length=128)]


# These structs reject unknown fields, since ignoring one could open the network.
class Transform(msgspec.Struct, forbid_unknown_fields=True):
    headers: dict[str, Annotated[str, Meta(max_length=2048)]] | None = None


class Rule(msgspec.Struct, forbid_unknown_fields=True):
    transform: Transform | None = None


class EgressOptions(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    dns_servers: list[str] | None = None
    rules: dict[str, Annotated[list[Rule], Meta(max_length=1)]] | None = None
    egress_proxy: ProxyOptions | None = None

    def egress(
        self, allow_internet: bool | None, present_proxy: EgressProxy | None = None
    ) -> Egress:
        rules = {
            host: [
                parse_injection(header, value)
                for rule in listed
                for header, value in ((rule.transform and rule.transform.headers) or {}).items()
            ]
            for host, listed in (self.rules or {}).items()
        }
        return make_egress(
            allow_internet=allow_internet,
            allow=self.allow_out or (),
            deny=self.deny_out or (),
            dns_servers=self.dns_servers,
            rules=rules,
            proxy=self.egress_proxy.proxy(present_proxy) if self.egress_proxy else None,
        )


class NetworkUpdate(EgressOptions):
    allow_internet_access: bool | None = field(name="allow_internet_access", default=None)


class Network(EgressOptions):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = None
    https_ports: _Ports | None = None

    def ingress(self) -> Ingress:
        mask = self.mask_request_host or None
        if mask and not _HOST_MASK.fullmatch(mask.replace("${PORT}", "1")):
            raise ApiError(400, "maskRequestHost must be an ASCII host name, with a port if wanted")
        if wire.PORT in (self.https_ports or ()):
            raise ApiError(400, f"httpsPorts cannot hold {wire.PORT}, the port of envd")
        return Ingress(
            public=self.allow_public_traffic is not False,
            expose_loopback=self.expose_localhost_ports is not False,
            host_mask=mask,
            tls_ports=tuple(self.https_ports or ()),
        )


def placeholder(handle: str) -> str:
    return f"{_SECRET}{handle}}}"


def parse_injection(header: str, value: str) -> Injection:
    if _IDENTITY in value:
        raise Unsupported("iam (workload identity), whose tokens these rules use,")
    literal, *rest = value.split(_SECRET)
    parts: list[str | SecretReference] = [literal]
    for piece in rest:
        if not (match := _HANDLE.fullmatch(piece)):
            raise ApiError(
                400,
                f"the header {header[:64]!r} has an unclosed, empty or nested secret placeholder",
            )
        parts += [SecretReference(match[1].lower()), match[2]]
    # A randomized placeholder is a stand-in that the guest holds, and must send to have it swapped.
    handles = [part.handle for part in parts if isinstance(part, SecretReference)]
    randomized = any(handle.startswith(RANDOM_HANDLE_PREFIX) for handle in handles)
    return Injection(
        header, [part for part in parts if part], value.strip(" \t") if randomized else None
    )


def render(injection: Injection) -> str:
    return "".join(
        part if isinstance(part, str) else placeholder(part.handle) for part in injection.parts
    )


def network_view(options: Options, uninspected: list[str]) -> dict[str, object]:
    """Return a sandbox's network options as the API shows them, or {} if none was set."""
    ingress, egress = options.ingress, options.egress
    rules = {
        host: [
            {
                "transform": {
                    "headers": {each.header: render(each) for each in rule if each.trigger is None}
                }
            }
        ]
        for host, rule in egress.rules.items()
    }
    optional = {
        "allowOut": egress.allow,
        "denyOut": egress.deny_networks,
        "rules": rules,
        "egressProxy": egress.proxy and proxy_view(egress.proxy),
        "tlsPassthrough": uninspected,
        "maskRequestHost": ingress.host_mask,
        "httpsPorts": ingress.tls_ports,
    }
    view: dict[str, object] = {name: value for name, value in optional.items() if value}
    if egress.dns_servers is not None:
        view["dnsServers"] = egress.dns_servers
    if view or ingress != Ingress():
        view |= {
            "allowPublicTraffic": ingress.public,
            "exposeLocalhostPorts": ingress.expose_loopback,
        }
    return view
