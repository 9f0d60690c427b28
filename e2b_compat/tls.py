"""The server's certificate, from a private CA that can vouch for nothing but its domain."""

import secrets
import ssl
from pathlib import Path

from e2b_compat.settings import UsageError
from engine import issue_certificate, make_ca, public_part, write_durably

_LEAF_DAYS = 825  # Apple's clients accept no more.


def server_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # A ticket that arrives while a client writes from another thread can hang it, as it does
    # the `websockets` package's (OpenSSL issue 7967).
    context.num_tickets = 0
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UsageError(
            f"cannot use the certificate {certificate} with the key {key}: {error}"
        ) from None
    return context


def issue_private(directory: Path, hostname: str) -> tuple[ssl.SSLContext, str]:
    """Return a context with a new leaf for `*.hostname`, and the CA that clients must trust."""
    directory.mkdir(mode=0o700, exist_ok=True)
    ca_path, leaf_path = directory / f"ca-{hostname}.pem", directory / "server.pem"
    if not ca_path.exists():
        title = f"e2b-compat CA {secrets.token_hex(4)}"  # A client may trust several.
        write_durably(ca_path, make_ca(title, only_for=hostname))
    ca = ca_path.read_bytes()
    try:
        write_durably(leaf_path, issue_certificate(ca, f"*.{hostname}", _LEAF_DAYS))
    except ValueError:
        raise UsageError(f"{ca_path} is damaged; delete it to get a new CA") from None
    return server_context(leaf_path, leaf_path), public_part(ca)
