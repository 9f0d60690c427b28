"""Takes a call to a node: to the one that holds a lease, to whichever suits, or to them all."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from engine.cluster.front.links import Links, NodeLink, Unreachable
from engine.cluster.front.roster import Need, Roster
from engine.cluster.members import Member
from engine.errors import (
    Elsewhere,
    EngineError,
    HostFull,
    OverQuota,
    ShuttingDown,
    StoreFull,
    TemplateNotReady,
    Unavailable,
    WrongPlatform,
)

PATIENCE_S = 45  # For a node that is restarting, or a sandbox that is moving.
_POLL_S = 0.25
_MOST_TRIED = 8
# A node that raises one of these has done nothing, and another may do better.
_REFUSALS = (Elsewhere, HostFull, ShuttingDown, StoreFull, TemplateNotReady, Unreachable)
_T = TypeVar("_T")
Call = Callable[[NodeLink], Awaitable[_T]]


class Dispatcher:
    def __init__(self, roster: Roster, links: Links) -> None:
        self.roster, self._links = roster, links

    async def holder(self, lease: int) -> NodeLink:
        """Return the link to a lease's node, waiting if that has said that it is restarting."""
        deadline, is_fresh = time.monotonic() + PATIENCE_S, not self.roster.in_contact
        while True:
            member = self.roster.by_lease.get(lease)
            if member is None and is_fresh:
                raise Elsewhere("the node has left the cluster")
            if member and not (member.is_away and self.roster.in_contact):
                try:
                    return await self._links.to(member)
                except Unreachable:
                    if is_fresh:
                        raise
            elif member and is_fresh:
                if time.monotonic() > deadline:
                    raise Unavailable(f"the node {member.name} is still restarting")
                await asyncio.sleep(_POLL_S)
            await self.roster.refresh()
            is_fresh = True

    async def place(self, need: Need, call: Call[_T]) -> _T:
        """Make a call on the node that suits it best, and on others while they refuse it."""
        tried = set[str]()
        refusal: EngineError | None = None
        deadline, is_fresh = time.monotonic() + PATIENCE_S, False
        while len(tried) < _MOST_TRIED:
            if (member := self.roster.choose(need, tried)) is None:
                if is_fresh:
                    if not self._awaits_a_return(refusal) or time.monotonic() > deadline:
                        break
                    await asyncio.sleep(_POLL_S)
                    tried.clear()
                await self.roster.refresh()
                is_fresh = True
                continue
            tried.add(member.id)
            try:
                return await call(await self._links.to(member))
            except OverQuota:
                raise
            except WrongPlatform as error:
                need, refusal = need._replace(platform=error.name), error
            except _REFUSALS as error:
                # That a node was closed says less than why an open one refused.
                is_closed = isinstance(error, Elsewhere | ShuttingDown | Unreachable)
                refusal = refusal if refusal and is_closed else error
        wanted = "takes new sandboxes" if need.room else "is serving"
        raise refusal or Unavailable(f"no node {wanted}; `e2b-compat nodes list` shows them")

    async def anywhere(self, call: Call[_T]) -> _T:
        return await self.place(Need(room=False), call)

    async def on(self, node_id: str | None, call: Call[_T]) -> _T | None:
        """Make a call that can be done without, if its node is in service."""
        member = self.roster.by_id.get(node_id or "")
        return next(iter(await self.on_each([member] if member else [], call)), None)

    async def on_each(self, members: Iterable[Member], call: Call[_T]) -> list[_T]:
        """Return the answers of those that are in service and give one."""

        async def ask(member: Member) -> list[_T]:
            with contextlib.suppress(EngineError):
                return [await call(await self._links.to(member))]
            return []

        heard = (each for each in members if each.is_heard and not each.is_away)
        return [each for answers in await asyncio.gather(*map(ask, heard)) for each in answers]

    async def on_all(self, call: Call[object]) -> None:
        """Make a call on every node, and then raise the first error if there was one."""

        async def ask(lease: int) -> None:
            await call(await self.holder(lease))

        await self.roster.refresh()
        for result in await asyncio.gather(*map(ask, self.roster.by_lease), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    def _awaits_a_return(self, refusal: EngineError | None) -> bool:
        only_closed = refusal is None or isinstance(refusal, Elsewhere | ShuttingDown | Unreachable)
        returning = (each for each in self.roster.serving() if each.wish == "open")
        return only_closed and any(each.is_away for each in returning)
