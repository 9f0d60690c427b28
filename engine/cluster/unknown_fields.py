"""Keeps the fields that a newer release wrote, when an older one writes the record again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from engine.store.schema import as_json


class UnknownField(NamedTuple):
    path: tuple[str, ...]  # To the object that has it.
    holder_id: object  # That object's id, if it has one. Another in its place gets nothing.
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
    for path, holder_id, name, value in unknown:
        holder = whole
        try:
            for step in path:
                holder = holder[step]
        except (LookupError, TypeError):
            continue
        if isinstance(holder, dict) and holder.get("id") == holder_id:
            holder.setdefault(name, value)
    return as_json(whole)


def _missing(stored: Any, known: Any, path: tuple[str, ...]) -> Iterator[UnknownField]:
    if isinstance(stored, dict) and isinstance(known, dict):
        for name, value in stored.items():
            if name in known:
                yield from _missing(value, known[name], (*path, name))
            else:
                yield UnknownField(path, stored.get("id"), name, value)
