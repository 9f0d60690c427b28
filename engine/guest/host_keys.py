"""The key by which a guest's sshd is known. Made on the host, where it takes no time."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from envd import wire


def from_seed(seed: bytes) -> wire.HostKey:
    """`seed` has 32 bytes."""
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
