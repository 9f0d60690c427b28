"""Uploads the checkpoints of paused sandboxes, and keeps copies from filling the disk."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable

from engine.cluster.archive import SharedStore
from engine.cluster.node.repository import NodeRepository
from engine.errors import CheckpointUnusable, EngineError
from engine.sandboxes.collector import Collector

_AT_ONCE = 4
_RETRY_S = 2
_TIDY_S, _EVICT_S = 60, 5
_BATCH = 1000
_log = logging.getLogger(__name__)


class Uploads:
    """`in_use` returns the checkpoints whose local copies must stay."""

    def __init__(
        self,
        store: SharedStore,
        repository: NodeRepository,
        collector: Collector,
        in_use: Callable[[], set[str]],
    ) -> None:
        self._store, self._repository = store, repository
        self._collector, self._in_use = collector, in_use
        self.pending: dict[str, object] = {}  # Oldest first, each with a token of its last adding.
        self.has_searched = False
        self._added = asyncio.Event()
        self._failing = False

    def add(self, checkpoint_id: str) -> None:
        self.pending[checkpoint_id] = object()
        self._added.set()

    async def keep_uploading(self) -> None:
        while True:
            self._added.clear()
            if not (batch := dict(itertools.islice(self.pending.items(), _AT_ONCE))):
                await self._added.wait()
                continue
            needed = await self._repository.unarchived(batch)
            done = await asyncio.gather(*(self._upload(each, each in needed) for each in batch))
            for (key, token), is_done in zip(batch.items(), done, strict=True):
                if self.pending.pop(key) is not token or not is_done:
                    self.add(key)
            if not all(done):
                await asyncio.sleep(_RETRY_S)

    async def keep_tidy(self) -> None:
        """Find what a crash left un-uploaded, and what other nodes have made into garbage."""
        while True:
            ids = self._store.each_id()
            while batch := await asyncio.to_thread(lambda: set(itertools.islice(ids, _BATCH))):  # noqa: B023
                for key in await self._repository.unarchived(batch):
                    self.add(key)
            self.has_searched = True
            await self._collector.sweep()
            await asyncio.sleep(_TIDY_S)

    async def keep_room(self) -> None:
        space = self._store.space
        while True:
            await asyncio.sleep(_EVICT_S)
            if space.room_mib() < 2 * space.line_mib:
                with contextlib.suppress(EngineError):
                    await self._store.evict(self._in_use(), 3 * space.line_mib)

    async def _upload(self, checkpoint_id: str, needed: bool) -> bool:
        """Say whether there is no more to do for it."""
        if not (needed and self._store.has(checkpoint_id)):
            return True
        try:
            await self._store.publish(checkpoint_id)
        except CheckpointUnusable as error:
            _log.error("A paused sandbox cannot be uploaded: %s", error)
        except EngineError as error:
            if not self._failing:
                _log.error(
                    "Paused sandboxes stay on this node until they can be uploaded: %s", error
                )
            self._failing = True
            return False
        else:
            if self._failing:
                _log.info("Paused sandboxes are being uploaded again")
            self._failing = False
        return True
