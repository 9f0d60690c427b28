"""The server's certificate, from a private CA that can vouch for nothing but its domain."""

import datetime
import ipaddress
import secrets
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from e2b_compat.settings import UsageError
from engine import write_durably

_CA_DAYS, _LEAF_DAYS = 20 * 365, 825  # Apple's clients accept no longer leaf.
_PEM = serialization.Encoding.PEM
_Key = ec.EllipticCurvePrivateKey


def server_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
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
        _write(ca_path, *_make_ca(hostname))
    ca = x509.load_pem_x509_certificate(ca_path.read_bytes())
    ca_key = serialization.load_pem_private_key(ca_path.read_bytes(), None)
    assert isinstance(ca_key, _Key)
    key = ec.generate_private_key(ec.SECP256R1())
    leaf = (
        _builder(_name("e2b-compat server"), ca.subject, key, _LEAF_DAYS, is_ca=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(f"*.{hostname}")]), False)
    )
    _write(leaf_path, leaf.sign(ca_key, hashes.SHA256()), key)
    return server_context(leaf_path, leaf_path), ca.public_bytes(_PEM).decode()


def _make_ca(hostname: str) -> tuple[x509.Certificate, _Key]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"e2b-compat CA {secrets.token_hex(4)}")  # A client may trust several.
    addresses = [x509.IPAddress(ipaddress.ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
    constraints = x509.NameConstraints([x509.DNSName(hostname)], addresses)
    builder = _builder(name, name, key, _CA_DAYS, is_ca=True).add_extension(constraints, True)
    return builder.sign(key, hashes.SHA256()), key


def _builder(
    subject: x509.Name, issuer: x509.Name, key: _Key, days: int, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=days - 1))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), True)
        .add_extension(usage, True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _write(path: Path, certificate: x509.Certificate, key: _Key) -> None:
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_durably(path, certificate.public_bytes(_PEM) + private)
