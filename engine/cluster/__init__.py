"""Many machines that share PostgreSQL and an object store. This module is their public API.

It needs the package's extra `cluster`, so nothing that one machine runs imports it.
"""

from engine.cluster.keyring import Keyring
from engine.cluster.postgres import Connection, Postgres, lock

__all__ = ["Connection", "Keyring", "Postgres", "lock"]
