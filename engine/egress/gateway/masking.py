"""Masks injected secrets that a server echoes back.

A mask is as long as its secret, and a secret is found even if it is split between reads.
"""

from collections.abc import Iterable


class Masker:
    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._secrets = set(filter(None, secrets))
        self._longest = max(map(len, self._secrets), default=0)
        self._held = self._held_masked = b""

    def whole(self, data: bytes) -> bytes:
        return self._mask(data, data)

    def feed(self, data: bytes) -> bytes:
        """Take more of the body, and return the masked bytes that are safe to send on.

        The tail of an unfinished line is always held back. Holding only what looks like a secret's
        start would let a guest guess the secret from the timing.
        """
        if not self._secrets:
            return data
        plain = self._held + data
        masked = self._mask(plain, self._held_masked + data)
        cut = max(len(plain) - self._longest + 1, plain.rfind(b"\n") + 1)
        self._held, self._held_masked = plain[cut:], masked[cut:]
        return masked[:cut]

    def finish(self) -> bytes:
        return self._held_masked

    def _mask(self, plain: bytes, partly_masked: bytes) -> bytes:
        masked = bytearray(partly_masked)
        for secret in self._secrets:
            start = plain.find(secret)
            while start >= 0:
                masked[start : start + len(secret)] = b"*" * len(secret)
                start = plain.find(secret, start + 1)
        return bytes(masked)
