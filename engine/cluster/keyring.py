"""The keys that a cluster's processes share. They are in the database, under the cluster's key."""

import hashlib
import os
from collections.abc import Callable

from engine.cluster.postgres import Postgres
from engine.errors import HostError
from engine.util.sealing import Sealer

_MIGRATIONS = ("CREATE TABLE keys (name text PRIMARY KEY, sealed bytea NOT NULL)",)


def _random_key() -> bytes:
    return os.urandom(32)


class Keyring:
    """A key's name is the path that one machine has it at, below its data directory."""

    def __init__(self, database: Postgres, cluster_key: bytes) -> None:
        self._database, self._sealer = database, Sealer(hashlib.sha256(cluster_key).digest())

    @classmethod
    async def open(cls, database: Postgres, cluster_key: bytes) -> "Keyring":
        await database.migrate("keys", _MIGRATIONS)
        keyring = cls(database, cluster_key)
        await keyring.get("check")  # A process with the wrong key must add none of its own.
        return keyring

    async def get(self, name: str, make: Callable[[], bytes] = _random_key) -> bytes:
        """Return a key. Whoever asks first makes it."""
        sql = """INSERT INTO keys VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET sealed = keys.sealed RETURNING sealed"""
        sealed = await self._database.value(sql, name, self._sealer.seal(make(), name))
        return self._unseal(name, sealed)

    async def put(self, name: str, key: bytes) -> None:
        sql = "INSERT INTO keys VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET sealed = $2"
        await self._database.value(sql, name, self._sealer.seal(key, name))

    async def starting_with(self, prefix: str) -> dict[str, bytes]:
        rows = await self._database.rows("SELECT * FROM keys WHERE starts_with(name, $1)", prefix)
        return {name: self._unseal(name, sealed) for name, sealed in rows}

    def _unseal(self, name: str, sealed: bytes) -> bytes:
        if (key := self._sealer.unseal(sealed, name)) is None:
            raise HostError("the cluster key is not the one that this database was set up with")
        return key
