"""Implements `NodeApi`, mostly by passing calls on to the node's engine."""

import collections
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from engine.api import SandboxStatus
from engine.cluster.archive import Archive, SharedStore
from engine.cluster.members import template_key
from engine.cluster.node.index import SharedIndex
from engine.cluster.node.moving import Mover
from engine.errors import Elsewhere
from engine.history.interfaces import Recording
from engine.local import LocalEngine
from engine.records import Options, SandboxRecord

# These read no shared record, so they work while the database is down.
_LOCAL = frozenset(
    (
        *("guest_socket", "add_notes", "add_processes", "events", "variables", "latest_samples"),
        *("post", "build", "build_log", "abandon_build"),
    )
)
_RECENT_TEMPLATES = 16


class NodeCalls:
    """Any other call first catches up, so it sees whatever another node has acknowledged."""

    def __init__(
        self,
        engine: LocalEngine,
        index: SharedIndex,
        store: SharedStore,
        mover: Mover,
        recorder: Recording,
        catch_up: Callable[[], Awaitable[None]],
        takes_new: Callable[[], bool],
        durable_in: Archive | None,
    ) -> None:
        self._engine, self._index, self._store, self._mover = engine, index, store, mover
        self._recorder, self.catch_up, self._takes_new = recorder, catch_up, takes_new
        self._durable_in = durable_in  # Set if a pause must be uploaded before it is answered.
        self.recent_templates = collections.OrderedDict[str, None]()
        self.starting = 0

    def __getattr__(self, name: str) -> Any:
        async def caught_up(*positional: Any, **named: Any) -> Any:
            await self.catch_up()
            return await method(*positional, **named)

        method = getattr(self._engine, name)
        return method if name in _LOCAL else caught_up

    async def create(
        self, owner: str, template: str, options: Options, *positional: Any, **named: Any
    ) -> SandboxRecord:
        self._require_open()
        self.starting += 1
        try:
            await self.catch_up()
            record = await self._engine.create(owner, template, options, *positional, **named)
        finally:
            self.starting -= 1
        self.recent_templates[key := template_key(owner, template)] = None
        self.recent_templates.move_to_end(key)
        if len(self.recent_templates) > _RECENT_TEMPLATES:
            self.recent_templates.popitem(last=False)
        return record

    async def pause(self, owner: str, sandbox_id: str, *positional: Any, **named: Any) -> None:
        await self.catch_up()
        if self._durable_in:
            await self._durable_in.check()
        sandbox = await self._engine.sandboxes.load(owner, sandbox_id)
        await self._engine.pause(owner, sandbox_id, *positional, **named)
        if self._durable_in:
            await self.upload(sandbox.record.checkpoint_id)

    async def find(self, sandbox_id: str) -> SandboxStatus | None:
        status = await self._engine.find(sandbox_id)
        if status and not status.paused and not self._index.holds(sandbox_id):
            return replace(status, elsewhere=True)
        return status

    async def reach(self, sandbox_id: str) -> SandboxStatus:
        sandbox = self._index.in_memory(sandbox_id)
        if not (sandbox and sandbox.machine):  # It may be resumed, under its team's limits.
            await self.catch_up()
        return await self._engine.reach(sandbox_id)

    async def runs(self, sandbox_id: str) -> bool:
        return bool((sandbox := self._index.in_memory(sandbox_id)) and sandbox.machine)

    async def take_over(self, sandbox_id: str) -> None:
        self._require_open()
        await self.catch_up()
        await self._mover.take_over(sandbox_id)

    async def upload(self, checkpoint_id: str) -> None:
        if checkpoint_id.isalnum() and self._store.has(checkpoint_id):
            await self._store.publish(checkpoint_id)

    async def flush_history(self, sandbox_id: str) -> None:
        await self._recorder.flush(sandbox_id=sandbox_id)

    def _require_open(self) -> None:
        if not self._takes_new():
            raise Elsewhere("this node takes no more sandboxes")
