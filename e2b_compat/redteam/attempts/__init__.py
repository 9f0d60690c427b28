"""Each function is one class of bypass. Its name and its docstring go into the report."""

from e2b_compat.redteam.attempts import (
    addresses,
    credentials,
    datagrams,
    http1,
    http2,
    lifecycle,
    names,
    proxies,
)
from e2b_compat.redteam.trial import Attempt

_IN_ORDER: list[Attempt] = [
    names.forged_dns,
    names.shared_address,
    names.ambiguous_name,
    names.data_in_dns,
    names.doubtful_hello,
    addresses.internal_address,
    addresses.dns_rebinding,
    addresses.other_ports,
    http1.host_switch,
    http1.request_smuggling,
    http1.inner_tunnel,
    http2.http2_authority,
    http2.version_smuggling,
    datagrams.side_doors,
    datagrams.datagrams_under_names,
    datagrams.internal_datagrams,
    credentials.secret_to_wrong_peer,
    credentials.secret_after_redirect,
    credentials.echoed_secret,
    credentials.replaced_secret,
    lifecycle.stale_flows,
    lifecycle.lifecycle_gap,
    lifecycle.borrowed_identity,
    lifecycle.exhaustion,
    proxies.internal_via_egress_proxy,
    proxies.internal_via_upstream_proxy,
]
ATTEMPTS = {attempt.__name__: attempt for attempt in _IN_ORDER}
