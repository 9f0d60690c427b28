"""The history of a cluster's sandboxes, in PostgreSQL.

Nodes only append: events to the repository's outbox, and entries to `history_batches`. Every other
table is written under one lock, so numbers follow the order of commits and no two writers deadlock.
"""

from engine.cluster.history.service import SharedHistory

__all__ = ["SharedHistory"]
