"""Masks injected secrets that a server echoes back.

A mask is as long as its secret, and a secret is found even if it is split between reads.
"""

from collections.abc import Iterable

_PREFIX_BYTES = 5  # Of a gRPC message: whether it is compressed, and its length.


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
        rest, self._held, self._held_masked = self._held_masked, b"", b""
        return rest

    def _mask(self, plain: bytes, partly_masked: bytes) -> bytes:
        masked = bytearray(partly_masked)
        for secret in self._secrets:
            start = plain.find(secret)
            while start >= 0:
                masked[start : start + len(secret)] = b"*" * len(secret)
                start = plain.find(secret, start + 1)
        return bytes(masked)


class CompressedMessage(Exception):
    pass


class MessageMasker(Masker):
    """Masks the body of a gRPC reply, and holds nothing back once a message is whole.

    A stream's peers wait for each other's messages, which need not end in a line break.
    """

    def __init__(self, secrets: Iterable[bytes]) -> None:
        super().__init__(secrets)
        self._prefix, self._missing_bytes = b"", 0

    def feed(self, data: bytes) -> bytes:
        at = last_end = 0
        while at < len(data):
            if len(self._prefix) < _PREFIX_BYTES:
                piece = data[at : at + _PREFIX_BYTES - len(self._prefix)]
                self._prefix, at = self._prefix + piece, at + len(piece)
                if self._prefix[0] & 1:
                    raise CompressedMessage
                self._missing_bytes = int.from_bytes(self._prefix[1:])
            if len(self._prefix) == _PREFIX_BYTES:
                step = min(self._missing_bytes, len(data) - at)
                self._missing_bytes, at = self._missing_bytes - step, at + step
                if not self._missing_bytes:
                    self._prefix, last_end = b"", at
        whole_messages = super().feed(data[:last_end]) + self.finish() if last_end else b""
        return whole_messages + super().feed(data[last_end:])
