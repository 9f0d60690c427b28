"""What a node does by itself once it serves: follow the cluster, describe itself, and drain."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from engine.api import BuiltInStatus
from engine.assembly import Assembly
from engine.cluster.members import REPORT_INTERVAL_S, Report
from engine.cluster.node.calls import NodeCalls
from engine.cluster.node.moving import Mover
from engine.cluster.node.peers import Peers
from engine.cluster.node.presence import Presence
from engine.cluster.node.repository import NodeRepository
from engine.cluster.node.tables import SharedTables
from engine.cluster.node.uploads import Uploads
from engine.cluster.repository import failed_job
from engine.errors import EngineError
from engine.local import LocalEngine
from engine.records import JobStatus, Secret
from engine.store.repository import Put
from engine.util.coalescing import Coalesced

_SURVEY_S = 5
_WAITING_BUILD_S = 60  # How long a drain waits for a client to start the build that it asked for.
_MAX_STALLS = 100


class Chores:
    def __init__(
        self,
        engine: LocalEngine,
        parts: Assembly,
        tables: SharedTables,
        repository: NodeRepository,
        presence: Presence,
        peers: Peers,
        uploads: Uploads,
        mover: Mover,
        calls: NodeCalls,
    ) -> None:
        self._engine, self._parts, self._tables = engine, parts, tables
        self._repository, self._presence, self._peers = repository, presence, peers
        self._uploads, self._mover, self._calls = uploads, mover, calls
        self._index, self._identity = parts.transitions.index, presence.describe()
        self._written_mib: dict[str, int] = {}
        self._unknown_builds: set[str] = set()
        self._owners_with_new_secrets: set[str] = set()
        self.catch_up = Coalesced(self._catch_up)
        tables.secrets.follow(self._on_secret)
        self._abandon_sandboxes = presence.on_fenced
        presence.describe, presence.holds_nothing = self._describe, self._holds_nothing
        presence.on_fenced = self._on_fenced

    async def keep_up(self) -> None:
        teams_version = 0
        while True:
            await self.catch_up()
            await self._count_spawns()
            if teams_version != (teams_version := self._tables.teams_version):
                # The front that suspended a team may not have reached this node.
                for owner in filter(self._engine.quotas.is_suspended, self._repository.limits):
                    self._parts.tasks.spawn(self._engine.halt(owner))
            await asyncio.sleep(REPORT_INTERVAL_S)

    async def keep_surveying(self) -> None:
        quotas = self._engine.quotas
        while True:
            await self._peers.survey()
            self._parts.gateway.closed = self._peers.closed | self._presence.outside_closed
            self._parts.booter.other_platforms = self._peers.fingerprints()
            quotas.written_elsewhere_mib = self._peers.written_mib()
            limited = [name for name, each in quotas.limits.items() if each.disk_mib is not None]
            self._written_mib = {
                name: mib for name in limited if (mib := await quotas.running_mib(name))
            }
            await self._settle_builds()
            await asyncio.sleep(_SURVEY_S)

    async def keep_draining(self) -> None:
        def is_wanted() -> bool:
            return self._presence.wish == "draining"

        builds = self._engine.builds
        while True:
            moved = False
            if is_wanted() and self._index.by_id:
                await self._peers.survey()
                takers = self._peers.takers(self._identity.platform)
                moved = await self._mover.hand_over_some(takers, is_wanted)
            for record in builds.unfinished() if is_wanted() else ():
                if record.status is JobStatus.WAITING and (
                    time.time() - record.created_at > _WAITING_BUILD_S
                ):
                    builds.abandon(record, "its node was drained; start the build again")
            if not moved:
                await asyncio.sleep(REPORT_INTERVAL_S)

    async def _catch_up(self) -> None:
        await self._tables.refresh()
        while self._owners_with_new_secrets:
            await self._parts.gateway.update_owner(self._owners_with_new_secrets.pop())

    def _on_secret(self, old: Secret | None, new: Secret | None) -> None:
        self._owners_with_new_secrets.update(each.owner for each in (old, new) if each)

    async def _on_fenced(self) -> None:
        for owner in {each.owner for each in self._engine.builds.unfinished()}:
            self._engine.builds.cancel_all(owner, "its node was out of contact for too long")
        await self._abandon_sandboxes()

    async def _count_spawns(self) -> None:
        spawns, self._engine.sandboxes.spawns = self._engine.sandboxes.spawns, {}
        sql = """INSERT INTO spawns VALUES ($1, $2, $3) ON CONFLICT (template_id)
            DO UPDATE SET number = spawns.number + $2, last_at = greatest(spawns.last_at, $3)"""
        for template_id, (number, last_at) in spawns.items():
            await self._repository.database.value(sql, template_id, number, last_at)

    async def _settle_builds(self) -> None:
        """Record the ends of builds that an outage has left unfinished in the database."""
        with contextlib.suppress(EngineError):
            await self._engine.builds.record_ends()
        known = {each.id for each in self._engine.builds.unfinished()}
        unknown = [
            each for each in await self._repository.unfinished_jobs() if each.id not in known
        ]
        for record in unknown:
            # One that is just beginning is unknown only once.
            if record.id in self._unknown_builds:
                await self._repository.commit(Put(failed_job(record, "an outage cut it short")))
        self._unknown_builds = {each.id for each in unknown}

    def _holds_nothing(self) -> bool:
        return self._uploads.has_searched and not (
            self._repository.held
            or self._repository.doubtful
            or self._uploads.pending
            or self._calls.starting
            or self._engine.quotas.is_starting
            or self._engine.builds.unfinished()
        )

    def _describe(self) -> Report:
        room, built_ins = self._parts.machines.room(), self._engine.built_ins
        stalled = [(each, why) for each in self._index.by_id.values() if (why := each.stall)]
        return replace(
            self._identity,
            load=room.load,
            sandboxes=len(self._index.by_id),
            free_memory_mib=room.free_memory_mib,
            free_disk_mib=self._engine.quotas.free_mib(),
            pending_uploads=len(self._uploads.pending),
            templates=list(self._calls.recent_templates),
            built_ins=[
                BuiltInStatus(name, *readiness, built_ins.pooled(name))
                for name, readiness in built_ins.readiness().items()
            ],
            stalls={each.id: (each.record.owner, why) for each, why in stalled[:_MAX_STALLS]},
            written_mib=self._written_mib,
            passthrough=self._parts.gateway.site.passthrough,
        )
