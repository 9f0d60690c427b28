"""What fronts do for the cluster as a whole. All of it is safe for several to do at once."""

import asyncio
import logging
import random

from msgspec.structs import replace

from engine.cluster.connecting import Cluster
from engine.cluster.front.locating import LOST_WITH_NODE, Locator, Whereabouts
from engine.cluster.repository import PostgresRepository, failed_job
from engine.history import events
from engine.records import Cause, JobRecord, Loss, SandboxRecord
from engine.store.repository import Put
from engine.store.schema import decode
from engine.templates.builds.service import KEPT_FINISHED

_WATCH_S, _REGISTER_S, _TIDY_S = 1, 10, 1800
_BURIED_AT_ONCE, _MOVED_AT_ONCE = 100, 16
_TIDYING = (
    """WITH gone AS (
        DELETE FROM catalog WHERE record IS NULL AND changed_at < now() - interval '1 day'
        RETURNING id, version),
    counts AS (DELETE FROM spawns WHERE template_id IN (SELECT id FROM gone))
    UPDATE versions SET forgotten = greatest(forgotten, (SELECT max(version) FROM gone))""",
    "DELETE FROM losses WHERE lost_at < now() - interval '7 days'",
    "DELETE FROM fronts WHERE seen_at < now() - interval '10 minutes'",
    """DELETE FROM nodes WHERE seen_at < now() - interval '7 days'
        AND id NOT IN (SELECT node FROM leases)""",
    "DELETE FROM holds WHERE let_go AND windows IS NULL AND NOT is_held(checkpoint_id, owner)",
    f"""DELETE FROM jobs WHERE id IN (SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY owner ORDER BY number DESC) FROM jobs
        WHERE finished) AS ranked WHERE row_number > {KEPT_FINISHED})""",
)
_TIDYING_S = 600
_log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, cluster: Cluster, locator: Locator, *, keeps_history: bool) -> None:
        self._cluster, self._locator, self._keeps_history = cluster, locator, keeps_history
        self._database, self._repository = cluster.database, PostgresRepository(cluster.database)

    async def keep_watch(self) -> None:
        while True:
            await self.reap()
            while await self.bury() == _BURIED_AT_ONCE:
                pass
            await self._fail_builds()
            await self._move_suspended()
            await asyncio.sleep(_WATCH_S)

    async def keep_registered(self, address: str, port: int) -> None:
        """Tell the nodes where this front is, so that they can keep their guests away."""
        sql = """INSERT INTO fronts VALUES ($1, $2, now())
            ON CONFLICT (address, port) DO UPDATE SET seen_at = now()"""
        while True:
            await self._database.value(sql, address, port)
            await asyncio.sleep(_REGISTER_S)

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(random.uniform(0.5, 1.5) * _TIDY_S)
            await self.tidy()

    async def tidy(self) -> None:
        for sql in _TIDYING:
            async with self._database.connection(_TIDYING_S) as db:
                await db.execute(sql)
        await self._cluster.archive.sweep(self._repository.referenced)

    async def reap(self) -> None:
        """Delete expired leases, but only after a whole lease in which most nodes were heard.

        When most are silent, or nobody could look, the fault is probably the database's.
        """
        names = await self._database.rows(
            """WITH long_ago AS (SELECT now() - $1 / 3.0 * interval '1 s'),
            most_are_silent AS (
                SELECT 2 * count(*) FILTER (WHERE seen_at < (TABLE long_ago)) > count(*)
                FROM leases JOIN nodes ON nodes.id = node),
            calm_since AS (
                UPDATE calm SET looked_at = now(), since = CASE
                    WHEN (TABLE most_are_silent) OR looked_at < (TABLE long_ago) THEN now()
                    ELSE since END RETURNING since)
            DELETE FROM leases WHERE expires < now()
                AND (TABLE calm_since) < now() - $1 * interval '1 s'
                RETURNING (SELECT name FROM nodes WHERE nodes.id = node)""",
            self._cluster.config.lease_s,
        )
        for (name,) in names:
            _log.error(
                "The node %s has not renewed its lease, so its running sandboxes are lost", name
            )

    async def bury(self) -> int:
        """End some of the running sandboxes that have no lease, and return how many."""
        orphans = "SELECT id FROM sandboxes WHERE lease IS NULL AND state = 'running' LIMIT $1"
        if not await self._database.value(orphans, 1):
            return 0
        async with self._database.transaction() as db:
            rows = await db.fetch(
                f"""DELETE FROM sandboxes WHERE id = ANY (ARRAY ({orphans} FOR UPDATE SKIP LOCKED))
                RETURNING id, record, (SELECT extract(epoch FROM seen_at)::float8 FROM nodes
                    WHERE nodes.id = node)""",
                _BURIED_AT_ONCE,
            )
            for key, text, heard_at in rows:
                record = decode(SandboxRecord, key, text)
                await self._repository.apply(db, Put(Loss(key, record.owner, LOST_WITH_NODE)))
                if self._keeps_history:
                    end = events.describe(record, "killed", Cause("lost", detail=LOST_WITH_NODE))
                    ended_at = max(heard_at or end.event.time, end.event.run_started_at)
                    end = replace(end, event=replace(end.event, run_ended_at=ended_at))
                    await self._repository.apply(db, Put(end))
        return len(rows)

    async def _fail_builds(self) -> None:
        sql = "SELECT id, record FROM jobs WHERE lease IS NULL AND NOT finished"
        for row in await self._database.rows(sql):
            await self._repository.commit(Put(failed_job(decode(JobRecord, *row), LOST_WITH_NODE)))

    async def _move_suspended(self) -> None:
        sql = """SELECT id, owner, state, lease, node, checkpoint_id, memory_mib, false
            FROM sandboxes WHERE lease IS NULL AND state = 'suspended' ORDER BY random() LIMIT $1"""
        for row in await self._database.rows(sql, max(0, _MOVED_AT_ONCE - self._locator.moves)):
            self._locator.begin_move(Whereabouts(*row))
