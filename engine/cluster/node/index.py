"""Finds sandboxes on a node, which must claim one that does not run before it changes it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from engine.cluster.node.lease import Lease
from engine.cluster.node.repository import NodeRepository
from engine.errors import Elsewhere, Unavailable
from engine.records import SandboxRecord, State
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.lifecycle import Phase
from engine.sandboxes.sandbox import Keep, Sandbox
from engine.store.tables import Tables


class SharedIndex(SandboxIndex):
    """What it knows of a sandbox that it does not hold can be out of date at any moment."""

    def __init__(
        self,
        sandboxes: Iterable[Sandbox],
        tables: Tables,
        keep: Keep,
        repository: NodeRepository,
        lease: Lease,
        takes_new: Callable[[], bool],
    ) -> None:
        self._repository, self._lease, self._takes_new = repository, lease, takes_new
        self.idle: dict[str, Sandbox] = {}  # Held, but not running, and so to be let go of.
        self.has_idle = asyncio.Event()
        super().__init__(sandboxes, tables, keep)

    def holds(self, sandbox_id: str) -> bool:
        return sandbox_id in self._repository.held

    def put(self, sandbox: Sandbox) -> None:
        super().put(sandbox)
        if sandbox.record.state is not State.RUNNING:
            self.idle[sandbox.id] = sandbox
            self.has_idle.set()

    def remove(self, sandbox: Sandbox) -> None:
        super().remove(sandbox)
        self.idle.pop(sandbox.id, None)

    def let_go(self, sandbox: Sandbox) -> None:
        """The object stays the only one of its id, since callers may be waiting for its lock."""
        self.remove(sandbox)
        self.expect(sandbox)

    async def load(self, sandbox_id: str) -> Sandbox | None:
        if sandbox := self._known(sandbox_id):
            return sandbox
        record = await self._repository.get(SandboxRecord, sandbox_id)
        if sandbox := self._known(sandbox_id):
            return sandbox
        if (sandbox := self._sandbox_of(record)) and record:
            sandbox.record = record
        return sandbox

    @contextlib.asynccontextmanager
    async def exclusive(
        self, sandbox: Sandbox, *, even_if_suspended: bool = False
    ) -> AsyncIterator[None]:
        if self.cut_off:
            raise Unavailable("the cluster's database is unavailable to this sandbox's node")
        async with sandbox.lock:
            if not (sandbox.new or sandbox.gone or self.holds(sandbox.id)):
                await self._claim(sandbox, even_if_suspended)
            if sandbox.phase is Phase.SUSPENDED and not even_if_suspended:
                raise Elsewhere(f"sandbox {sandbox.id} is moving to another node")
            yield

    def require_resumable(self, sandbox: Sandbox) -> None:
        # Should the lease end while the VM starts, another node could start the same sandbox.
        if not self._lease.is_fresh:
            raise Unavailable("this node cannot renew its lease")
        if sandbox.paused and not self._takes_new():
            raise Elsewhere("this node takes no more sandboxes")

    def _known(self, sandbox_id: str) -> Sandbox | None:
        sandbox = self.in_memory(sandbox_id)
        if sandbox and (self.holds(sandbox_id) or sandbox.new or sandbox.changing):
            return sandbox
        return None

    async def _claim(self, sandbox: Sandbox, even_if_suspended: bool) -> None:
        if record := await self._repository.claim(sandbox.id, even_if_suspended=even_if_suspended):
            sandbox.record = record
            self.put(sandbox)
        else:
            sandbox.gone = True
            self.remove(sandbox)
