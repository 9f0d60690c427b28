"""A front's part of `EngineApi` for sandboxes. Lists come from the database, and changes go to
the node that has the sandbox."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from engine.api import SandboxDetails, SandboxStatus, brief
from engine.cluster.front.dispatch import Dispatcher
from engine.cluster.front.links import NodeLink
from engine.cluster.front.locating import Locator
from engine.cluster.front.roster import Need
from engine.cluster.members import template_key
from engine.cluster.repository import PostgresRepository
from engine.egress.messages import Site
from engine.egress.policy import Policy
from engine.errors import Unavailable
from engine.history.entries import Sample
from engine.history.events import EventQuery
from engine.history.interfaces import Reading
from engine.records import Egress, EventRecord, Options, SandboxRecord
from engine.sandboxes.histories import StoredHistories
from engine.store.repository import Place, SandboxQuery

_LAST_ENTRIES_S = 2.5  # By then, a node has written all that it knew of a sandbox that has ended.


def _at_its_node(name: str, **kind: bool) -> Callable[..., Awaitable[Any]]:
    async def method(
        self: "SandboxCalls", owner: str, sandbox_id: str, *positional: Any, **named: Any
    ) -> Any:
        def call(link: NodeLink) -> Any:
            return getattr(link.api, name)(owner, sandbox_id, *positional, **named)

        return await self.locator.at(owner, sandbox_id, call, **kind)

    return method


def _from_its_history(name: str) -> Callable[..., Awaitable[Any]]:
    async def method(self: "SandboxCalls", owner: str, sandbox_id: str) -> Any:
        if not self._history.recorder.enabled:  # Then only its node's memory has any.
            return await _at_its_node(name)(self, owner, sandbox_id)
        await self._await_entries(owner, sandbox_id)
        return await getattr(self._histories, name)(owner, sandbox_id)

    return method


class SandboxCalls:
    def __init__(
        self,
        repository: PostgresRepository,
        dispatcher: Dispatcher,
        locator: Locator,
        history: Reading,
    ) -> None:
        self._repository, self._dispatcher, self.locator = repository, dispatcher, locator
        self._database, self._roster = repository.database, dispatcher.roster
        self._history, self._histories = history, StoredHistories(history, self._record)
        self.count_running, self.history = repository.count_running, self._histories.of
        self.ended, self.next_lifecycle_events = history.ended, history.next_events
        self.activity, self.usage, self.totals = history.activity, history.usage, history.totals

    connect = _at_its_node("connect", starts=True)
    pause = _at_its_node("pause")
    fork = _at_its_node("fork")
    snapshot = _at_its_node("snapshot")
    roll_back = _at_its_node("roll_back")
    kill = _at_its_node("kill", ends=True)
    kill_if_paused = _at_its_node("kill_if_paused")
    set_timeout = _at_its_node("set_timeout")
    set_paused_retention = _at_its_node("set_paused_retention")
    variables = _at_its_node("variables")
    logs = _from_its_history("logs")
    samples = _from_its_history("samples")
    decisions = _from_its_history("decisions")
    processes = _from_its_history("processes")

    async def create(
        self, owner: str, template: str, options: Options, *positional: Any, **named: Any
    ) -> SandboxRecord:
        async def call(link: NodeLink) -> SandboxRecord:
            record = await link.api.create(owner, template, options, *positional, **named)
            member = self._roster.by_id.get(link.member.id)
            self.locator.remember(record.id, member.lease if member else None)
            return record

        await self._require_support(options.egress)
        return await self._dispatcher.place(Need(template=template_key(owner, template)), call)

    async def set_egress(self, owner: str, sandbox_id: str, *positional: Any, **named: Any) -> None:
        await self._require_support(*positional, **named)
        await _at_its_node("set_egress")(self, owner, sandbox_id, *positional, **named)

    async def describe(self, owner: str, sandbox_id: str) -> SandboxDetails:
        record = await self._record(owner, sandbox_id)
        [status] = self._statuses([record])
        names = {name for each in self._roster.serving() for name in each.report.passthrough}
        policy = Policy(record.options.egress, Site(passthrough=sorted(names)))
        status = replace(status, record=replace(status.record, options=record.options))
        return SandboxDetails(status, policy.passthrough_in_effect())

    async def page(
        self, owner: str, query: SandboxQuery, after: Place | None, limit: int
    ) -> list[SandboxStatus]:
        return self._statuses(await self._repository.page(owner, query, after, limit))

    async def latest_samples(self, owner: str, sandbox_ids: list[str]) -> dict[str, Sample]:
        sql = "SELECT DISTINCT lease FROM sandboxes WHERE id = ANY ($1) AND owner = $2"
        wanted = [each for each in sandbox_ids if "\0" not in each]
        leases = [lease for (lease,) in await self._database.rows(sql, wanted, owner)]
        answers = await self._dispatcher.on_each(
            filter(None, map(self._roster.by_lease.get, leases)),
            lambda link: link.api.latest_samples(owner, wanted),
        )
        return {key: sample for each in answers for key, sample in each.items()}

    async def lifecycle_events(
        self, owner: str, query: EventQuery, limit: int
    ) -> list[EventRecord]:
        return await self._histories.lifecycle_events(owner, query, limit)

    async def _require_support(self, egress: Egress) -> None:
        """A sandbox may move to any node, so all of them must know what its proxy is."""
        if egress.proxy is None:
            return
        await self._roster.refresh()
        if not all(each.report.knows_egress_proxies for each in self._roster.serving()):
            raise Unavailable("an egress proxy cannot be set until every node has been upgraded")

    async def _record(self, owner: str, sandbox_id: str) -> SandboxRecord:
        record = await self._repository.get(SandboxRecord, sandbox_id)
        if record is None or record.owner != owner:
            raise await self.locator.missing(owner, sandbox_id)
        return record

    def _statuses(self, records: list[SandboxRecord]) -> list[SandboxStatus]:
        reports = (each.report for each in self._roster.serving())
        stalls = {key: why for each in reports for key, (_, why) in each.stalls.items()}
        return [
            SandboxStatus(brief(each), 0, stall=stalls.get(each.id), damaged=each.damaged)
            for each in records
        ]

    async def _await_entries(self, owner: str, sandbox_id: str) -> None:
        """Return once the history has what the sandbox's node has gathered."""
        found = await self.locator.locate(sandbox_id)
        if found and found.owner == owner:
            await self._dispatcher.on(found.node, lambda link: link.api.flush_history(sandbox_id))
            return
        history = await self._history.of(owner, sandbox_id)
        if history is None:
            raise await self.locator.missing(owner, sandbox_id)
        ago_s = time.time() - history.latest.time
        await asyncio.sleep(min(_LAST_ENTRIES_S, _LAST_ENTRIES_S - ago_s))
