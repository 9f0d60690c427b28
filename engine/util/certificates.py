"""Private certificate authorities. A PEM here is a certificate followed by its key."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_CA_DAYS = 20 * 365
_PEM = serialization.Encoding.PEM
_Key = ec.EllipticCurvePrivateKey


def make_ca(title: str, only_for: str | None = None, *, for_client: bool = False) -> bytes:
    """Make a self-signed CA, and return its PEM.

    With `only_for`, the CA can vouch only for names in that domain, and for no IP address.
    """
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(title)
    builder = _builder(name, name, key, _CA_DAYS, is_ca=True, for_client=for_client)
    if only_for:
        addresses = [x509.IPAddress(ipaddress.ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
        builder = builder.add_extension(
            x509.NameConstraints([x509.DNSName(only_for)], addresses), True
        )
    return _pem(builder.sign(key, hashes.SHA256()), key)


def issue_certificate(
    ca_pem: bytes, hostname: str, days: int, *, for_client: bool = False
) -> bytes:
    ca, ca_key = (
        x509.load_pem_x509_certificate(ca_pem),
        serialization.load_pem_private_key(ca_pem, None),
    )
    assert isinstance(ca_key, _Key)
    key = ec.generate_private_key(ec.SECP256R1())
    leaf = (
        _builder(_name("Sandbox server"), ca.subject, key, days, is_ca=False, for_client=for_client)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(hostname)]), False)
    )
    return _pem(leaf.sign(ca_key, hashes.SHA256()), key)


def public_part(pem: bytes) -> str:
    return x509.load_pem_x509_certificate(pem).public_bytes(_PEM).decode()


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: _Key,
    days: int,
    *,
    is_ca: bool,
    for_client: bool = False,
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
    purpose = ExtendedKeyUsageOID.CLIENT_AUTH if for_client else ExtendedKeyUsageOID.SERVER_AUTH
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=days - 1))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), True)
        .add_extension(usage, True)
        .add_extension(x509.ExtendedKeyUsage([purpose]), False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _pem(certificate: x509.Certificate, key: _Key) -> bytes:
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(_PEM) + private
