"""Checkpoints in the object store, where every node can reach them."""

from engine.cluster.archive.archive import Archive
from engine.cluster.archive.location import open_objects
from engine.cluster.archive.objects import Objects
from engine.cluster.archive.store import SharedStore

__all__ = ["Archive", "Objects", "SharedStore", "open_objects"]
