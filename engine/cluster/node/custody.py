"""Keeps the rows that name a node's lease in step with the sandboxes that the node has."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

from engine.cluster.node.index import SharedIndex
from engine.cluster.node.repository import NodeRepository
from engine.errors import EngineError
from engine.history import events
from engine.history.interfaces import Recording
from engine.records import Cause, State
from engine.sandboxes.lifecycle import Phase, event_kind
from engine.sandboxes.sandbox import Sandbox
from engine.sandboxes.transitions import Transitions
from engine.store.repository import Put
from engine.util.tasks import Tasks

_RETRY_S, _COMPARE_S = 1, 10
_FENCED = Cause("lost", detail="its node was out of contact for longer than its lease")


class Custody:
    """`upload` is given the checkpoint of each sandbox that the node lets go of."""

    def __init__(
        self,
        repository: NodeRepository,
        index: SharedIndex,
        transitions: Transitions,
        recorder: Recording,
        tasks: Tasks,
        upload: Callable[[str], None],
    ) -> None:
        self._repository, self._index, self._transitions = repository, index, transitions
        self._recorder, self._tasks, self._upload = recorder, tasks, upload
        self._releasing: set[str] = set()
        self._compare_at = 0.0

    async def keep_releasing(self) -> None:
        """Let go of each sandbox that does not run, so that any node can take it."""
        while not self._tasks.closing:
            self._index.has_idle.clear()
            for key in self._index.idle.keys() - self._releasing - self._repository.doubtful:
                self._releasing.add(key)
                self._tasks.spawn(self._release_when_free(self._index.idle[key]))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._index.has_idle.wait(), _RETRY_S)

    async def keep_comparing(self) -> None:
        """Put right what failed writes have left: soon if one is known, and now and then anyway."""
        while not self._tasks.closing:
            if self._repository.doubtful or time.monotonic() >= self._compare_at:
                self._compare_at = time.monotonic() + _COMPARE_S
                await self.compare()
            await asyncio.sleep(_RETRY_S)

    async def compare(self) -> None:
        leased, held = await self._repository.leased(), self._repository.held
        differing = {key for key, _ in leased.items() ^ {(k, v.serial) for k, v in held.items()}}
        for key in (differing | self._repository.doubtful) - self._index.unrecorded_ends:
            await self._repair(key)

    async def abandon_all(self) -> None:
        """End every sandbox here, once the lease is gone. Their rows are no longer this node's."""

        async def abandon(sandbox: Sandbox) -> None:
            async with sandbox.lock:
                await self._abandon(sandbox)

        while sandboxes := [*filter(None, map(self._index.in_memory, self._repository.held))]:
            await asyncio.gather(*(self._tasks.spawn(abandon(each)) for each in sandboxes))
        self._repository.held.clear()

    async def release(self, sandbox: Sandbox) -> None:
        """The caller holds the sandbox's lock."""
        self._upload(sandbox.record.checkpoint_id)
        self._let_go(sandbox)
        try:
            await self._repository.release(sandbox.id)
        except EngineError:
            self._compare_at = 0

    async def _release_when_free(self, sandbox: Sandbox) -> None:
        async with sandbox.lock:
            self._releasing.discard(sandbox.id)
            if sandbox.id in self._index.idle.keys() - self._repository.doubtful:
                await self.release(sandbox)

    async def _repair(self, key: str) -> None:
        repository = self._repository
        sandbox = self._index.in_memory(key)
        if sandbox is None and (row := await repository.leased_row(key)):
            sandbox = self._index.in_memory(key) or Sandbox(row.record)
            self._index.expect(sandbox)
        if sandbox is None:
            repository.doubtful.discard(key)
            return
        if sandbox.changing:  # A change under way explains most differences.
            return
        async with sandbox.lock:
            row, held = await repository.leased_row(key), repository.held.get(key)
            if row is None:  # A kill has landed after all.
                await self._abandon(sandbox)
            elif held and (row.serial != held.serial or key in repository.doubtful):
                await self._write_again(sandbox, Phase(row.record.state))
            elif not held and row.record.state is State.RUNNING:  # So has a failed create.
                repository.held[key], sandbox.record, sandbox.new = row, row.record, False
                await self._transitions.lose(sandbox, "its start was cut short by an outage")
            elif not held:
                self._upload(row.record.checkpoint_id)
                await repository.release(key)
            repository.doubtful.discard(key)

    async def _write_again(self, sandbox: Sandbox, stored: Phase) -> None:
        record = sandbox.record
        if (kind := event_kind(stored, sandbox.phase)) == "updated":
            await self._repository.commit(Put(record))
        else:
            cause = Cause(detail="the last change was cut short by an outage, and is undone")
            event = events.describe(replace(record, paused_at=None), kind, cause)
            await self._recorder.commit(Put(record), event)

    async def _abandon(self, sandbox: Sandbox) -> None:
        if self._repository.held.pop(sandbox.id, None) and sandbox.machine:
            await self._transitions.discard(sandbox, _FENCED)
        elif not sandbox.gone:
            self._let_go(sandbox)

    def _let_go(self, sandbox: Sandbox) -> None:
        self._transitions.schedule(sandbox, float("inf"))
        self._index.let_go(sandbox)
