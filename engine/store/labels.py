"""The numbers by which a database finds sandboxes.

A sandbox has one label for its owner, one for its template and one for each pair of its metadata.
Labels are stored, so the way in which they are computed must never change.
"""

import hashlib

import msgspec

from engine.records import SandboxRecord
from engine.store.repository import SandboxQuery

# Each label is a row that every pause and resume writes again. So a sandbox with more pairs than
# this gets one label in their place, and searches by metadata read every such sandbox.
MAX_LABELLED_PAIRS = 32


def of_sandbox(record: SandboxRecord) -> list[int]:
    owner, metadata = record.owner, record.options.metadata
    many = len(metadata) > MAX_LABELLED_PAIRS
    pairs = [of_many_pairs(owner)] if many else _of_pairs(owner, metadata)
    return list({_label(owner), _label(owner, "template", record.template_id), *pairs})


def of_query(owner: str, query: SandboxQuery, limit: int) -> list[int]:
    """Return up to `limit` labels that every match has, unless it has too many pairs."""
    labels = _of_pairs(owner, dict(list(query.metadata.items())[: limit - 1]))
    if query.template_id is not None:
        labels.append(_label(owner, "template", query.template_id))
    return labels or [_label(owner)]


def of_all(owner: str, template_id: str | None, metadata: dict[str, str]) -> list[int]:
    """Return a label for the template and for every pair, as PostgreSQL keeps them in one row."""
    of_template = [] if template_id is None else [_label(owner, "template", template_id)]
    return of_template + _of_pairs(owner, metadata)


def of_many_pairs(owner: str) -> int:
    return _label(owner, "many pairs")


def _of_pairs(owner: str, metadata: dict[str, str]) -> list[int]:
    return [_label(owner, "pair", key, value) for key, value in metadata.items()]


def _label(*words: str) -> int:
    digest = hashlib.blake2b(msgspec.msgpack.encode(words), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
