"""Finds the node that has a sandbox, or chooses one for a sandbox that none has."""

import asyncio
import collections
import contextlib
import time
from typing import NamedTuple, TypeVar

from engine.cluster.front.dispatch import PATIENCE_S, Call, Dispatcher
from engine.cluster.front.links import NodeLink, Unreachable
from engine.cluster.front.roster import Need
from engine.cluster.repository import PostgresRepository
from engine.errors import Elsewhere, EngineError, NotFound, ShuttingDown, Unavailable
from engine.records import Loss, State
from engine.sandboxes.service import no_such_sandbox
from engine.util.tasks import Tasks, outcome

LOST_WITH_NODE = "its node stopped answering"
_REMEMBERED = 200_000
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5
_SEARCHES = 4
_T = TypeVar("_T")


class Whereabouts(NamedTuple):
    id: str
    owner: str
    state: str
    lease: int | None
    node: str | None  # The one that ran it last.
    checkpoint_id: str
    memory_mib: int
    is_archived: bool

    @property
    def is_lost(self) -> bool:
        return self.state == State.RUNNING and self.lease is None


class Locator:
    def __init__(
        self, repository: PostgresRepository, dispatcher: Dispatcher, tasks: Tasks
    ) -> None:
        self._repository, self._dispatcher, self._tasks = repository, dispatcher, tasks
        self._roster = dispatcher.roster
        self._leases = collections.OrderedDict[str, int]()  # Of running sandboxes, for traffic.
        self._moving: dict[str, asyncio.Task[None]] = {}
        self._searching = asyncio.Semaphore(_SEARCHES)

    @property
    def moves(self) -> int:
        return len(self._moving)

    def remember(self, sandbox_id: str, lease: int | None) -> None:
        self._leases.pop(sandbox_id, None)
        if lease is not None:
            self._leases[sandbox_id] = lease
            if len(self._leases) > _REMEMBERED:
                self._leases.popitem(last=False)

    async def locate(self, sandbox_id: str) -> Whereabouts | None:
        sql = """SELECT id, owner, state, lease, node, checkpoint_id, memory_mib, state <> 'running'
            AND EXISTS (SELECT FROM checkpoints WHERE checkpoints.id = checkpoint_id)
            FROM sandboxes WHERE id = $1"""
        row = None if "\0" in sandbox_id else await self._repository.database.row(sql, sandbox_id)
        found = Whereabouts(*row) if row else None
        self.remember(sandbox_id, found.lease if found and found.state == State.RUNNING else None)
        return found

    async def missing(self, owner: str, sandbox_id: str) -> NotFound:
        return no_such_sandbox(owner, sandbox_id, await self._repository.get(Loss, sandbox_id))

    async def at(
        self,
        owner: str,
        sandbox_id: str,
        call: Call[_T],
        *,
        starts: bool = False,
        ends: bool = False,
    ) -> _T:
        """Make a call about a sandbox. It `starts` a paused one, or `ends` one in any state."""
        pauses = _Pauses()
        while True:
            found = await self.locate(sandbox_id)
            if found is None or found.owner != owner:
                raise await self.missing(owner, sandbox_id)
            if found.is_lost:
                raise no_such_sandbox(owner, sandbox_id, Loss(sandbox_id, owner, LOST_WITH_NODE))
            try:
                if found.lease is not None:
                    return await call(await self._dispatcher.holder(found.lease))
                if found.state == State.PAUSED or ends:
                    return await self._place(found, call, starts)
                await self.move(found)
            except (Elsewhere, ShuttingDown) as error:
                await pauses.wait(error)

    async def route(self, sandbox_id: str, attempt: Call[_T]) -> _T | None:
        """Make an attempt at a sandbox's traffic until it does not raise `Elsewhere`.

        Return None if there is no such sandbox. This needs no database if the sandbox runs.
        """
        if (lease := self._remembered(sandbox_id)) is not None:
            with contextlib.suppress(Elsewhere, Unreachable):  # It may have moved since.
                return await attempt(await self._dispatcher.holder(lease))
        pauses = _Pauses()
        while True:
            found = await self._locate_even_in_an_outage(sandbox_id)
            if found is None or found.is_lost:
                return None
            try:
                if found.lease is not None:
                    return await attempt(await self._dispatcher.holder(found.lease))
                if found.state == State.PAUSED:
                    return await self._place(found, attempt, self._has_open_node())
                await self.move(found)
            except Elsewhere as error:
                await pauses.wait(error)

    async def move(self, found: Whereabouts) -> None:
        """Have a node run a sandbox that a draining one has let go of."""
        await outcome(self.begin_move(found))

    def begin_move(self, found: Whereabouts) -> asyncio.Task[None]:
        if found.id not in self._moving:
            moving = self._place(found, lambda link: link.api.take_over(found.id), starts=True)
            self._moving[found.id] = self._tasks.begin(moving)
            self._moving[found.id].add_done_callback(lambda _: self._moving.pop(found.id))
        return self._moving[found.id]

    def _remembered(self, sandbox_id: str) -> int | None:
        """Return the sandbox's last lease, if that node would say promptly that it is wrong."""
        holder = self._roster.by_lease.get(self._leases.get(sandbox_id, 0))
        if holder and (holder.state in ("open", "cordoned") or not self._roster.in_contact):
            return holder.lease
        return None

    def _has_open_node(self) -> bool:
        return any(each.takes_new and each.is_heard for each in self._roster.by_lease.values())

    async def _place(self, found: Whereabouts, call: Call[_T], starts: bool) -> _T:
        async def after_upload(link: NodeLink) -> _T:
            home = self._roster.by_id.get(found.node or "")
            if starts and not found.is_archived and home and home.id != link.member.id:
                with contextlib.suppress(EngineError):  # The call then says what is missing.
                    source = await self._dispatcher.holder(home.lease or 0)
                    await source.api.upload(found.checkpoint_id)
            return await call(link)

        need = Need(room=starts, memory_mib=found.memory_mib, home=found.node)
        return await self._dispatcher.place(need, after_upload)

    async def _locate_even_in_an_outage(self, sandbox_id: str) -> Whereabouts | None:
        async def ask(link: NodeLink) -> Whereabouts | None:
            if not await link.api.runs(sandbox_id):
                return None
            lease = self._roster.by_id[link.member.id].lease
            self.remember(sandbox_id, lease)
            return Whereabouts(sandbox_id, "", State.RUNNING, lease, None, "", 0, False)

        async with self._searching:  # Strangers can name any id, and must not use up the pool.
            if self._roster.in_contact:
                with contextlib.suppress(Unavailable):
                    return await self.locate(sandbox_id)
            for found in filter(None, await self._dispatcher.on_each(self._roster.serving(), ask)):
                return found
        return await self.locate(sandbox_id)


class _Pauses:
    """Spaces the tries at a sandbox that is changing hands."""

    def __init__(self) -> None:
        self._deadline, self._next_s = time.monotonic() + PATIENCE_S, 0.0

    async def wait(self, error: Exception) -> None:
        if time.monotonic() > self._deadline:
            raise Unavailable(f"no node could take the call in time: {error}") from None
        await asyncio.sleep(self._next_s)
        self._next_s = min(max(2 * self._next_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
