"""Teams' limits on a node, which count the sandboxes of every node."""

import contextlib
from collections.abc import AsyncIterator

from engine.cluster.node.repository import NodeRepository
from engine.records import Shape
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.quotas import NO_SIZE, Limits, Quotas
from engine.store.checkpoints import CheckpointStore
from engine.store.tables import Tables
from engine.templates.builds.cache import BuildCache


class SharedQuotas(Quotas):
    """The count that decides is made in the commit. This one spares a VM that would be refused."""

    def __init__(
        self,
        tables: Tables,
        store: CheckpointStore,
        index: SandboxIndex,
        cache: BuildCache,
        repository: NodeRepository,
    ) -> None:
        super().__init__(tables, store, index, cache)
        self._repository, self.limits = repository, repository.limits

    @contextlib.asynccontextmanager
    async def one_more_running(
        self, owner: str, shape: Shape = NO_SIZE, sandbox_id: str | None = None
    ) -> AsyncIterator[None]:
        async with super().one_more_running(owner, shape, sandbox_id):
            if self.limits.get(owner, Limits()).caps_running:
                async with self._repository.database.connection() as db:
                    await self._repository.require_room(db, owner, sandbox_id or "", shape)
            yield
