"""Deletes the checkpoints that no record names."""

import asyncio
import contextlib
import itertools
import logging

from engine.errors import EngineError
from engine.records import Layer, Template
from engine.store.checkpoints import CheckpointStore
from engine.store.tables import Tables
from engine.util.tasks import Tasks, outcome
from engine.vm.pool import Pool

_BATCH = 1000
_GATHERING_S = 0.2  # Changes that come within this time share one pass.
_log = logging.getLogger(__name__)


class Collector:
    """A pass looks only at the checkpoints that were released since the last one.

    Nothing is deleted until `verifying`, the check of the whole database, has passed.
    """

    def __init__(
        self,
        store: CheckpointStore,
        tables: Tables,
        pool: Pool,
        tasks: Tasks,
        verifying: asyncio.Task[None],
    ) -> None:
        self._store, self._repository, self._pool = store, tables.repository, pool
        self._tasks, self._verifying = tasks, verifying
        self._wanted = self._running = False
        tables.templates.follow(self._on_template)
        tables.layers.follow(self._on_layer)

    def request(self) -> None:
        self._wanted = True
        if not self._running:
            self._running = True
            self._tasks.spawn(self._run())

    async def sweep(self) -> None:
        """Look at every checkpoint once, to find those that a crash left behind."""
        try:
            await outcome(self._verifying)
        except EngineError as error:
            _log.error("Restore the database from a backup. No checkpoint is deleted: %s", error)
            return
        ids = self._store.each_id()
        while batch := await asyncio.to_thread(lambda: set(itertools.islice(ids, _BATCH))):
            if garbage := batch - await self._repository.referenced(batch):
                self._store.released |= garbage
                self.request()

    async def _run(self) -> None:
        try:
            with contextlib.suppress(EngineError):  # A later pass tries again.
                await outcome(self._verifying)
                while self._wanted:
                    await asyncio.sleep(_GATHERING_S)
                    self._wanted = False
                    await self._collect()
        finally:
            self._running = False

    async def _collect(self) -> None:
        store = self._store
        # A pinned checkpoint is released again when its pin goes.
        candidates = {each for each in store.released if not store.is_pinned(each)}
        store.released.clear()
        try:
            unnamed = candidates - await self._repository.referenced(candidates)
        except EngineError:
            store.released |= candidates
            raise
        # One that was pinned during the query may have gained a record since.
        garbage = {each for each in unnamed - store.released if not store.is_pinned(each)}
        self._pool.discard(garbage)
        await store.delete(garbage)

    def _on_template(self, old: Template | None, new: Template | None) -> None:
        if old:
            self._store.released |= old.checkpoint_ids - (new.checkpoint_ids if new else set())

    def _on_layer(self, old: Layer | None, _new: Layer | None) -> None:
        if old:
            self._store.released.add(old.checkpoint_id)
