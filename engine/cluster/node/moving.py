"""Moves running sandboxes between nodes. One suspends and uploads each, and another resumes it."""

import asyncio
import logging
import time
from collections.abc import Callable

from engine.cluster.archive import Archive, SharedStore
from engine.cluster.members import Member
from engine.cluster.node.custody import Custody
from engine.errors import (
    EngineError,
    HostFull,
    ShuttingDown,
    StoreFull,
    Unavailable,
    WrongPlatform,
)
from engine.records import Cause, State
from engine.sandboxes.lifecycle import Phase
from engine.sandboxes.quotas import Quotas
from engine.sandboxes.sandbox import Sandbox
from engine.sandboxes.transitions import Transitions
from engine.util.tasks import Tasks

_AT_ONCE = 4
_DRAIN = Cause("drain")
# Another node, or a later try, may do better after these.
_PASSING = (HostFull, ShuttingDown, StoreFull, Unavailable, WrongPlatform)
_log = logging.getLogger(__name__)


class Mover:
    def __init__(
        self,
        transitions: Transitions,
        custody: Custody,
        store: SharedStore,
        archive: Archive,
        quotas: Quotas,
        tasks: Tasks,
    ) -> None:
        self._transitions, self._index, self._custody = transitions, transitions.index, custody
        self._store, self._archive, self._quotas, self._tasks = store, archive, quotas, tasks
        self._obstacle = ""

    async def hand_over_some(self, takers: list[Member], is_wanted: Callable[[], bool]) -> bool:
        """Move a few sandboxes that one of `takers` has room for, and say whether that worked."""
        running = [each for each in self._index.by_id.values() if each.machine]
        room_mib = [each.report.free_memory_mib for each in takers] or [0]
        chosen: list[Sandbox] = []
        for sandbox in running:
            needed_mib = sandbox.machine.needed_mib if sandbox.machine else 0
            if len(chosen) < _AT_ONCE and not sandbox.changing and needed_mib <= max(room_mib):
                room_mib[room_mib.index(max(room_mib))] -= needed_mib
                chosen.append(sandbox)
        if not chosen:
            if any(not each.changing for each in running):
                self._say("no open node with the same processor and kernel has room")
            return False
        try:
            await self._archive.check()
            moves = [self._tasks.begin(self._hand_over(each, is_wanted)) for each in chosen]
            await asyncio.wait(moves)
            for move in moves:
                move.result()
        except EngineError as error:
            self._say(str(error))
            return False
        self._obstacle = ""
        return True

    async def take_over(self, sandbox_id: str) -> None:
        async def work(sandbox: Sandbox) -> None:
            async with self._index.exclusive(sandbox, even_if_suspended=True):
                if sandbox.phase is Phase.SUSPENDED:
                    await self._continue(sandbox)

        if sandbox := await self._index.load(sandbox_id):
            await self._tasks.complete(work(sandbox))

    async def _hand_over(self, sandbox: Sandbox, is_wanted: Callable[[], bool]) -> None:
        async with self._index.exclusive(sandbox):
            if not (sandbox.machine and is_wanted()):
                return
            await self._transitions.pause(
                sandbox,
                memory=True,
                strict=False,
                state=State.SUSPENDED,
                even_if_damaged=True,
                cause=_DRAIN,
            )
            try:
                await self._store.publish(sandbox.record.checkpoint_id)
            except EngineError:
                await self._continue(sandbox)
                raise
            await self._custody.release(sandbox)

    async def _continue(self, sandbox: Sandbox) -> None:
        transitions, record = self._transitions, sandbox.record
        transitions.schedule(sandbox, (record.deadline or float("inf")) - time.time())
        if sandbox.remaining_s <= 0:
            await transitions.expire(sandbox)
        elif self._quotas.is_suspended(record.owner):
            await transitions.stay_paused(sandbox, Cause("drain", detail="its team is suspended"))
        else:
            try:
                await transitions.resume(sandbox, record, boot=False, timeout_s=None, cause=_DRAIN)
            except _PASSING:
                raise
            except EngineError as error:
                sandbox.log(
                    f"Sandbox cannot run on after a move, and stays paused: {error}", "error"
                )
                await transitions.stay_paused(sandbox, Cause("drain", detail=str(error)))

    def _say(self, obstacle: str) -> None:
        kind = obstacle.partition(":")[0]  # The details differ from one try to the next.
        if kind != self._obstacle:
            _log.warning("The drain is waiting, as %s", obstacle)
        self._obstacle = kind
