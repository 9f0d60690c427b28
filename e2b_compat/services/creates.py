"""Remembers the creates that came with an idempotency key."""

import time
from typing import NamedTuple

from e2b_compat.services.sql import Sql

KEPT_S = 24 * 3600
_WHERE = "WHERE owner = ? AND key = ?"
Slot = tuple[str, str]  # A team and a key.


class Earlier(NamedTuple):
    fingerprint: str
    sandbox: str | None  # The record as JSON, if it is known.
    in_progress: bool = False


class Creates:
    """Whoever gets a claim ends it with `record`, `release` or `abandon`."""

    def __init__(self, database: Sql) -> None:
        self._database = database
        self.in_progress: dict[Slot, str] = {}  # The fingerprints of this process's requests.

    async def claim(self, slot: Slot, fingerprint: str) -> Earlier | None:
        """Take a key, or return the create that has it."""
        now = time.time()
        sql = f"SELECT request_hash, sandbox FROM idempotent_creates {_WHERE} AND created_at >= ?"
        for row in await self._database.read(sql, *slot, now - KEPT_S):
            return Earlier(*row)
        await self._database.write(
            ("DELETE FROM idempotent_creates WHERE created_at < ?", (now - KEPT_S,)),
            ("INSERT INTO idempotent_creates VALUES (?, ?, ?, ?, NULL)", (*slot, fingerprint, now)),
        )
        return None

    async def record(self, slot: Slot, sandbox: str) -> None:
        sql = f"UPDATE idempotent_creates SET sandbox = ? {_WHERE}"
        await self._database.write((sql, (sandbox, *slot)))

    async def release(self, slot: Slot) -> None:
        """Free the key of a create that made nothing."""
        await self._database.write((f"DELETE FROM idempotent_creates {_WHERE}", slot))

    async def abandon(self, slot: Slot) -> None:
        """Keep the key of a create whose outcome is unknown. Its row says that already."""
