"""Keeps the fields that a newer release wrote, when an older one writes the record again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from engine.store.schema import as_json

# Each step has a key, and the id of the object there. Another object in its place gets nothing.
_Path = tuple[tuple[str, object], ...]


class UnknownField(NamedTuple):
    path: _Path  # To the object that has it.
    name: str
    value: object


def unknown_fields(stored: str, record: object) -> list[UnknownField]:
    """Return what the JSON `stored` has, and `record`, which was decoded from it, lacks."""
    if (known := as_json(record)) == stored:
        return []
    return list(_missing(msgspec.json.decode(stored), msgspec.json.decode(known), ()))


def encode_with(record: object, unknown: list[UnknownField]) -> str:
    if not unknown:
        return as_json(record)
    whole = msgspec.json.decode(as_json(record))
    for path, name, value in unknown:
        holder = whole
        for key, holder_id in path:
            holder = holder.get(key)
            if not (isinstance(holder, dict) and holder.get("id") == holder_id):
                break
        else:
            holder.setdefault(name, value)
    return as_json(whole)


def _missing(stored: dict[str, Any], known: dict[str, Any], path: _Path) -> Iterator[UnknownField]:
    for name, value in stored.items():
        if name not in known:
            yield UnknownField(path, name, value)
        elif isinstance(value, dict) and isinstance(inner := known[name], dict):
            yield from _missing(value, inner, (*path, (name, inner.get("id"))))
