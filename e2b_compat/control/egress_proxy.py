"""Converts the API's `egressProxy` option to the engine's type, and back."""

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from e2b_compat.http.errors import ApiError
from engine import MAX_PROXY_CA_BYTES, EgressProxy, ProxyTls, make_egress_proxy


class TlsOptions(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    enabled: bool
    server_name: str | None = None
    ca_cert: str | None = None

    def tls(self) -> ProxyTls | None:
        if self.enabled:
            return ProxyTls(self.server_name or "", _certificates(self.ca_cert or ""))
        if self.server_name or self.ca_cert:
            raise ApiError(400, "the egress proxy's serverName and caCert need TLS to be enabled")
        return None


class ProxyOptions(msgspec.Struct, forbid_unknown_fields=True):
    address: str
    username: str | None = None
    password: str | None = None
    tls: TlsOptions | None = None
    keep: bool = False  # For the console, which cannot know the password or the CA.

    def proxy(self, present: EgressProxy | None) -> EgressProxy:
        if not self.keep:
            tls = self.tls.tls() if self.tls else None
            return make_egress_proxy(self.address, self.username or "", self.password or "", tls)
        if present is None or self != ProxyOptions(present.address, keep=True):
            raise ApiError(400, "keep goes with only the address of the sandbox's present proxy")
        return present


def _certificates(text: str) -> str:
    """Return the certificates in a PEM bundle, without its comments."""
    if not text.strip():
        return ""
    try:
        if len(data := text.encode()) <= MAX_PROXY_CA_BYTES and b"PRIVATE KEY" not in data:
            found = x509.load_pem_x509_certificates(data)
            return b"".join(each.public_bytes(Encoding.PEM) for each in found).decode()
    except (ValueError, x509.InvalidVersion):
        pass
    raise ApiError(
        400, f"the egress proxy's caCert must be PEM certificates, in {MAX_PROXY_CA_BYTES} bytes"
    )


def proxy_view(proxy: EgressProxy) -> dict[str, object]:
    view: dict[str, object] = {"address": proxy.address}
    if proxy.username:
        view["username"] = proxy.username
    if proxy.tls:
        named = {"serverName": proxy.tls.server_name} if proxy.tls.server_name else {}
        view["tls"] = {"enabled": True, **named}
    return view
