"""A front's part of `EngineApi` for builds.

A team's builds go to one node, since its uploads and cached steps are on that node's disk.
"""

from collections.abc import AsyncIterable, Awaitable
from typing import Any, NamedTuple, TypeVar

from engine.api import BuildHistory, LogQuery
from engine.cluster.front.dispatch import Call, Dispatcher
from engine.cluster.front.links import NodeLink
from engine.cluster.front.roster import Need
from engine.cluster.postgres import Postgres
from engine.errors import InvalidRequest, NotFound
from engine.records import JobRecord
from engine.sandboxes.service import Spawns
from engine.store.schema import decode
from engine.templates.builds.log import BuildEntry
from engine.templates.builds.plans import BuildPlan

_T = TypeVar("_T")


class _Job(NamedTuple):
    record: JobRecord
    lease: int | None  # None once it has finished, or its node has gone.
    node: str | None


class BuildCalls:
    def __init__(self, database: Postgres, dispatcher: Dispatcher) -> None:
        self._database, self._dispatcher = database, dispatcher

    async def request_build(self, owner: str, *positional: Any) -> JobRecord:
        def call(link: NodeLink) -> Awaitable[JobRecord]:
            return link.api.request_build(owner, *positional)

        builder = self._dispatcher.roster.by_lease.get(await self._builder(owner) or 0)
        need = Need(home=builder.id) if builder and builder.takes_new else Need(affinity=owner)
        return await self._dispatcher.place(need, call)

    async def has_upload(self, owner: str, template: str, label: str) -> bool:
        return await self._at_builder(
            owner, lambda link: link.api.has_upload(owner, template, label)
        )

    async def store_upload(
        self, owner: str, label: str, size: int, content: AsyncIterable[bytes]
    ) -> None:
        async def connected(link: NodeLink) -> NodeLink:
            return link

        # The content can be read only once, so no other node is tried after this one refuses.
        link = await self._at_builder(owner, connected)
        await link.api.store_upload(owner, label, size, content)

    async def delete_template(self, owner: str, name: str) -> None:
        await self._at_builder(owner, lambda link: link.api.delete_template(owner, name))

    async def start_build(
        self, owner: str, build_id: str, plan: BuildPlan, key: str | None = None
    ) -> None:
        if (lease := (await self._job(owner, build_id)).lease) is None:
            raise InvalidRequest(f"build {build_id} is not waiting: it was started or cancelled")
        await (await self._dispatcher.holder(lease)).api.start_build(owner, build_id, plan, key)

    async def abandon_build(self, owner: str, build_id: str, reason: str) -> None:
        if (lease := (await self._job(owner, build_id)).lease) is not None:
            await (await self._dispatcher.holder(lease)).api.abandon_build(owner, build_id, reason)

    async def build(self, owner: str, build_id: str) -> JobRecord:
        return await self._latest(await self._job(owner, build_id))

    async def build_log(self, owner: str, build_id: str, query: LogQuery) -> list[BuildEntry]:
        node = (await self._job(owner, build_id)).node
        log = await self._dispatcher.on(
            node, lambda link: link.api.build_log(owner, build_id, query)
        )
        return log or []

    async def build_history(self, owner: str) -> BuildHistory:
        jobs = [await self._latest(each) for each in await self._jobs(owner, "true")]
        rows = await self._database.rows(
            """SELECT id, spawns.number, last_at FROM catalog JOIN spawns ON template_id = id
                WHERE kind = 'templates' AND owner = $1""",
            owner,
        )
        spawns = {key: Spawns(number, last_at) for key, number, last_at in rows}
        return BuildHistory(sorted(jobs, key=lambda each: each.created_at), spawns)

    async def clear_build_cache(self) -> int:
        nodes = self._dispatcher.roster.serving()
        return sum(await self._dispatcher.on_each(nodes, lambda link: link.api.clear_build_cache()))

    async def _builder(self, owner: str) -> int | None:
        """Return the lease of the node that has the owner's newest unfinished build."""
        sql = """SELECT lease FROM jobs WHERE owner = $1 AND NOT finished AND lease IS NOT NULL
            ORDER BY number DESC LIMIT 1"""
        lease: int | None = await self._database.value(sql, owner)
        return lease

    async def _at_builder(self, owner: str, call: Call[_T]) -> _T:
        if (lease := await self._builder(owner)) is not None:
            return await call(await self._dispatcher.holder(lease))
        return await self._dispatcher.place(Need(room=False, affinity=owner), call)

    async def _job(self, owner: str, build_id: str) -> _Job:
        for job in [] if "\0" in build_id else await self._jobs(owner, "id = $2", build_id):
            return job
        raise NotFound(f"build '{build_id[:64]}' not found")

    async def _jobs(self, owner: str, where: str, *values: object) -> list[_Job]:
        sql = f"""SELECT id, record, CASE WHEN NOT finished THEN lease END, node FROM jobs
            WHERE owner = $1 AND {where}"""
        rows = await self._database.rows(sql, owner, *values)
        return [_Job(decode(JobRecord, key, text), lease, node) for key, text, lease, node in rows]

    async def _latest(self, job: _Job) -> JobRecord:
        """Only its node knows whether an unfinished build has been started."""
        if job.lease is None:
            return job.record
        names = job.record.owner, job.record.id
        return (
            await self._dispatcher.on(job.node, lambda link: link.api.build(*names)) or job.record
        )
