"""A node's lease. Every write names it, so deleting it fences the node at once."""

import time

from engine.cluster.config import NodeConfig
from engine.cluster.members import Report
from engine.cluster.postgres import Connection, Postgres
from engine.errors import Unavailable
from engine.store.schema import as_json

_RESTART_LEASES = 5  # A node that stops cleanly has this many leases' time to come back.


class Lease:
    """Give it a pool of its own, so that no crowd of requests can hold up a renewal."""

    def __init__(self, database: Postgres, node_id: str, node: NodeConfig, seconds: float) -> None:
        self._database, self.node_id, self._node, self._seconds = database, node_id, node, seconds
        self.number = 0
        self.wish = "open"  # The operator's.
        self._renewed_at = 0.0

    @property
    def is_fresh(self) -> bool:
        """Say whether at least half of the lease is left."""
        return time.monotonic() - self._renewed_at < self._seconds / 2

    async def take(self, report: Report) -> None:
        """Go on with the node's lease if it still has one, or else take a new one."""
        began, node = time.monotonic(), self._node
        [(self.number, self.wish)] = await self._database.rows(
            """WITH leased AS (
                INSERT INTO leases (node, expires) VALUES ($1, now() + $2 * interval '1 s')
                ON CONFLICT (node) DO UPDATE SET expires = excluded.expires RETURNING id)
            INSERT INTO nodes (id, name, address, port, report, seen_at)
                VALUES ($1, $3, $4, $5, $6, now()) ON CONFLICT (id)
                DO UPDATE SET address = $4, port = $5, report = $6, seen_at = now()
                RETURNING (TABLE leased), wish""",
            *(self.node_id, self._seconds, node.name, node.address, node.port, as_json(report)),
        )
        self._renewed_at = began

    async def renew(self, report: Report) -> bool:
        """Say whether the lease was still there."""
        began = time.monotonic()
        leases = _RESTART_LEASES if report.state == "restarting" else 1
        wish = await self._database.value(
            """WITH renewed AS (
                UPDATE leases SET expires = now() + $2 * interval '1 s' WHERE id = $1
                RETURNING node)
            UPDATE nodes SET report = $3, seen_at = now() WHERE id = (TABLE renewed)
                RETURNING wish""",
            *(self.number, self._seconds * leases, as_json(report)),
        )
        if wish is None:
            self._renewed_at = 0
            return False
        self.wish, self._renewed_at = wish, began
        return True

    async def give_up(self) -> None:
        await self._database.value("DELETE FROM leases WHERE id = $1", self.number)

    async def require(self, db: Connection) -> None:
        """Keep the lease from deletion until the transaction ends, or raise if it is gone."""
        if not await db.fetchval("SELECT id FROM leases WHERE id = $1 FOR KEY SHARE", self.number):
            raise fenced()


def fenced() -> Unavailable:
    return Unavailable("the node was out of contact for too long, and has lost its sandboxes")
