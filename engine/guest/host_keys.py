"""Makes a guest's SSH host key. That is done on the host, where it is fast."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from envd import wire


def from_seed(seed: bytes) -> wire.HostKey:
    """Derive an Ed25519 key from a 32-byte seed."""
    key = Ed25519PrivateKey.from_private_bytes(seed)
    private = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return wire.HostKey(private.decode(), public.decode() + "\n")
