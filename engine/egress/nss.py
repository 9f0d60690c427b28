"""Writes NSS's database of certificates, since few guests have the certutil that would.

It is one SQLite table. A row is a PKCS #11 object, and a column's name is an attribute's number.
"""

import contextlib
import hashlib
import sqlite3

from cryptography import x509

# The ranges that NSS 3.87 has columns for. With fewer, it could not add a user's own certificates.
_ATTRIBUTES = (
    *((0x0, 0x3), (0x10, 0x12), (0x80, 0x8B), (0x90, 0x90), (0x100, 0x10C), (0x110, 0x111)),
    *((0x120, 0x129), (0x130, 0x134), (0x160, 0x166), (0x170, 0x170), (0x180, 0x181)),
    *((0x200, 0x202), (0x210, 0x210), (0x300, 0x302), (0x400, 0x406), (0x480, 0x482)),
    *((0x500, 0x503), (0x40000211, 0x40000212), (0x80000001, 0x80000001)),
    *((0xCE534351, 0xCE534358), (0xCE534364, 0xCE534369), (0xCE534373, 0xCE534374)),
    *((0xCE536351, 0xCE536360), (0xCE5363B4, 0xCE5363B5), (0xD5A0DB00, 0xD5A0DB00)),
)


def database_trusting(der: bytes) -> bytes:
    """Return a cert9.db that trusts this CA for websites. NSS adds its other files itself."""
    ca = x509.load_der_x509_certificate(der)
    serial = ca.serial_number.to_bytes(ca.serial_number.bit_length() // 8 + 1)
    shared = {
        "a1": b"\1",  # CKA_TOKEN
        "a2": b"\0",  # CKA_PRIVATE
        "a3": b"sandbox-egress",  # CKA_LABEL
        "a81": ca.issuer.public_bytes(),  # CKA_ISSUER
        "a82": bytes([2, len(serial)]) + serial,  # CKA_SERIAL_NUMBER, in DER
    }
    certificate = shared | {
        "a0": (1).to_bytes(4),  # CKA_CLASS: CKO_CERTIFICATE
        "a11": der,  # CKA_VALUE
        "a80": bytes(4),  # CKA_CERTIFICATE_TYPE: CKC_X_509
        "a101": ca.subject.public_bytes(),  # CKA_SUBJECT
    }
    trust = shared | {
        "a0": bytes.fromhex("ce534353"),  # CKA_CLASS: CKO_NSS_TRUST
        "ace536358": bytes.fromhex("ce534352"),  # Servers: CKT_NSS_TRUSTED_DELEGATOR
        # Clients, code and mail: CKT_NSS_MUST_VERIFY_TRUST
        **dict.fromkeys(("ace536359", "ace53635a", "ace53635b"), bytes.fromhex("ce534353")),
        "ace536360": b"\0",  # CKA_TRUST_STEP_UP_APPROVED
        "ace5363b4": hashlib.sha1(der, usedforsecurity=False).digest(),  # CKA_CERT_SHA1_HASH
    }
    columns = [f"a{n:x}" for first, last in _ATTRIBUTES for n in range(first, last + 1)]
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY, {', '.join(columns)})")
        for number, row in enumerate((certificate, trust), 1):
            values = [number, *map(row.get, columns)]
            database.execute(f"INSERT INTO nssPublic VALUES (?{', ?' * len(columns)})", values)
        content = database.serialize()
    # Without SQLite's version in the header, since a template boots again when its files change.
    return content[:96] + bytes(4) + content[100:]
