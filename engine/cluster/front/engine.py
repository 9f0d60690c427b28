"""`EngineApi` as a front implements it. Traffic is not among its calls: a front relays that."""

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from engine.api import BuiltInStatus, Census
from engine.cluster.front.builds import BuildCalls
from engine.cluster.front.dispatch import Dispatcher
from engine.cluster.front.links import NodeLink
from engine.cluster.front.locating import Locator
from engine.cluster.front.roster import Need
from engine.cluster.front.sandboxes import SandboxCalls
from engine.cluster.repository import PostgresRepository
from engine.errors import NotFound
from engine.history.interfaces import Reading
from engine.records import OPERATOR, Template
from engine.sandboxes.quotas import DiskUse, Limits
from engine.store.repository import SandboxQuery
from engine.store.seals import WINDOW

_KILLED_AT_ONCE = 16
_BEST_FIRST = ("ready", "building", "failed")


def _on_any_node(name: str) -> Callable[..., Awaitable[Any]]:
    async def method(self: "ClusterEngine", *positional: Any, **named: Any) -> Any:
        def call(link: NodeLink) -> Any:
            return getattr(link.api, name)(*positional, **named)

        return await self._dispatcher.anywhere(call)

    return method


def _changing_secrets(name: str) -> Callable[..., Awaitable[Any]]:
    async def method(self: "ClusterEngine", owner: str, *positional: Any, **named: Any) -> Any:
        result = await _on_any_node(name)(self, owner, *positional, **named)
        # A node that misses this call learns of the change by itself, when it next can.
        sql = "SELECT DISTINCT lease FROM sandboxes WHERE owner = $1 AND state <> 'paused'"
        leases = [lease for (lease,) in await self._database.rows(sql, owner)]
        holders = filter(None, map(self._roster.by_lease.get, leases))
        await self._dispatcher.on_each(holders, lambda link: link.api.catch_up())
        return result

    return method


class ClusterEngine(SandboxCalls, BuildCalls):
    def __init__(
        self,
        repository: PostgresRepository,
        dispatcher: Dispatcher,
        locator: Locator,
        history: Reading,
    ) -> None:
        SandboxCalls.__init__(self, repository, dispatcher, locator, history)
        BuildCalls.__init__(self, repository.database, dispatcher)

    post = _on_any_node("post")
    template = _on_any_node("template")
    own_templates = _on_any_node("own_templates")
    public_templates = _on_any_node("public_templates")
    snapshots = _on_any_node("snapshots")
    assign_tags = _on_any_node("assign_tags")
    tag_history = _on_any_node("tag_history")
    remove_tags = _on_any_node("remove_tags")
    unpublish = _on_any_node("unpublish")
    secret = _on_any_node("secret")
    secrets = _on_any_node("secrets")
    create_secret = _changing_secrets("create_secret")
    update_secret = _changing_secrets("update_secret")
    delete_secret = _changing_secrets("delete_secret")

    async def publish(self, owner: str, template: str, name: str) -> Template:
        need = Need(affinity=owner)
        return await self._dispatcher.place(
            need, lambda link: link.api.publish(owner, template, name)
        )

    async def built_in_statuses(self) -> list[BuiltInStatus]:
        """A template is ready once any node has it."""
        by_name = collections.defaultdict[str, list[BuiltInStatus]](list)
        for member in self._roster.serving():
            for status in member.report.built_ins:
                by_name[status.name].append(status)
        return [
            min(some, key=lambda each: _BEST_FIRST.index(each.state))._replace(
                pooled=sum(each.pooled for each in some)
            )
            for some in by_name.values()
        ]

    async def set_limits(self, owner: str, limits: Limits) -> None:
        """Nodes read the limits from the table in which the caller has stored them."""

    async def halt(self, owner: str) -> None:
        await self._dispatcher.on_all(lambda link: link.api.halt(owner))

    async def erase(self, owner: str) -> None:
        async def kill(sandbox_id: str) -> None:
            with contextlib.suppress(NotFound):
                await self.kill(owner, sandbox_id, OPERATOR)

        while page := await self._repository.page(owner, SandboxQuery(), None, _KILLED_AT_ONCE):
            await asyncio.gather(*(kill(each.id) for each in page))
        await self._dispatcher.on_all(lambda link: link.api.erase(owner))
        for table in ("jobs", "losses"):  # Those of nodes that have gone.
            await self._database.value(f"DELETE FROM {table} WHERE owner = $1", owner)
        await self._history.recorder.purge(owner)

    async def census(self, owners: list[str]) -> dict[str, Census]:
        rows = await self._database.rows(
            """SELECT name, running.count, coalesce(running.sum, 0),
                (SELECT coalesce(sum(paused), 0)::bigint FROM totals WHERE owner = name),
                (SELECT count(*) FROM jobs WHERE owner = name AND NOT finished)
            FROM unnest($1::text[]) AS name, LATERAL (SELECT count(*), sum(memory_mib)
                FROM sandboxes WHERE owner = name AND state <> 'paused') AS running""",
            owners,
        )
        reports = (each.report for each in self._roster.serving())
        stalled = collections.Counter(
            owner for each in reports for owner, _ in each.stalls.values()
        )
        return {
            owner: Census(running, paused, stalled[owner], memory_mib, builds)
            for owner, running, memory_mib, paused, builds in rows
        }

    async def vcpus_in_use(self, owners: list[str]) -> dict[str, int]:
        rows = await self._database.rows(
            """SELECT owner, sum(vcpus) FROM sandboxes
            WHERE owner = ANY($1::text[]) AND state <> 'paused' GROUP BY owner""",
            owners,
        )
        return dict.fromkeys(owners, 0) | {row["owner"]: row["sum"] for row in rows}

    async def disk_use(self, owner: str) -> DiskUse:
        nodes = self._roster.serving()
        uses = await self._dispatcher.on_each(nodes, lambda link: link.api.disk_use(owner))
        saved_bytes = (await self._repository.usage(owner)).windows * WINDOW
        return DiskUse(
            -(-saved_bytes // 2**20),
            sum(each.running for each in uses),
            sum(each.build_cache for each in uses),
        )

    async def free_mib(self) -> int:
        return sum(each.report.free_disk_mib for each in self._roster.serving())
