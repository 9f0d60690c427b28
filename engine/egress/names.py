"""The canonical form of host names, in which they are matched, resolved, presented and logged."""

import re
from collections.abc import Container

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*([a-z0-9_-]{1,63})")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_LENGTH = 253


def canonical(text: str) -> str | None:
    """Return `text` in lower case, without a final dot.

    Return None if it is not a plain DNS name, or could be read as an address.
    """
    if not text.isascii() or len(text) > _MAX_LENGTH + 1:
        return None
    name = text.lower().removesuffix(".")
    match = _NAME.fullmatch(name)
    return name if match and len(name) <= _MAX_LENGTH and not _NUMBER.fullmatch(match[1]) else None


def canonical_pattern(text: str) -> str | None:
    """Like `canonical`, but also accept a name with `*.` in front."""
    name = canonical(text.removeprefix("*."))
    return f"*.{name}" if name and text.startswith("*.") else name


def best_match(name: str, patterns: Container[str]) -> str | None:
    """Return the pattern that equals `name`, or else the longest wildcard that covers it.

    `*.a.test` does not cover `a.test`.
    """
    labels = name.split(".")
    wildcards = (".".join(["*", *labels[depth:]]) for depth in range(1, len(labels)))
    return next((pattern for pattern in (name, *wildcards) if pattern in patterns), None)
