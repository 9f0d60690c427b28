"""Gathers what happens to a node's sandboxes, and appends it to the cluster's history."""

import asyncio
import functools
import time
import uuid
from collections.abc import Callable, Iterable

from engine.cluster.history import trimming, writing
from engine.cluster.history.chunks import ADD_BATCH, Chunk, chunks_of
from engine.cluster.history.keeper import Keeper
from engine.cluster.history.tables import changing
from engine.cluster.postgres import Postgres
from engine.config import HistoryConfig
from engine.history.backlog import Attempts, Backlog
from engine.history.entries import Entry, EntryKind
from engine.history.events import describe
from engine.records import EventRecord, SandboxRecord, State
from engine.store.repository import Change, Put, Repository
from engine.util.tasks import Tasks, outcome

_BATCH_S = 1
_SAMPLES_WAIT_S = 60  # Every sandbox makes samples all the time, and so they share rows.
_BATCH_ENTRIES = 5000  # A batch takes no further list once it has this many.
_Key = tuple[str, EntryKind]


class SharedRecorder:
    def __init__(
        self,
        database: Postgres,
        repository: Repository,
        keeper: Keeper,
        config: HistoryConfig,
        tasks: Tasks,
    ) -> None:
        self._database, self._repository = database, repository
        self._keeper, self._tasks = keeper, tasks
        self.enabled = config.days > 0
        self._backlog, self._attempts = Backlog(), Attempts()
        self._assumed: list[EventRecord] = []
        self._id, self._written = str(uuid.uuid4()), 0
        # It may have arrived although its write failed, so it is only ever sent again unchanged.
        self._batch: list[Chunk] = []
        self._lock = asyncio.Lock()

    async def commit(self, change: Change, event: EventRecord) -> None:
        if not self.enabled:
            await self._repository.commit(change)
            return
        await self._repository.commit(change, Put(event))
        if event.event.kind in ("paused", "killed"):  # Readers may no longer ask this node.
            self._tasks.spawn(self._flush(functools.partial(_keys_of, event.sandbox.id)))

    def add(self, sandbox_id: str, entry: Entry) -> None:
        if self.enabled:
            self._backlog.add(sandbox_id, entry)

    def assume_running(self, records: Iterable[SandboxRecord]) -> None:
        running = [each for each in records if each.state is State.RUNNING]
        self._assumed = [describe(each, "resumed") for each in running] if self.enabled else []

    async def flush(self, *, sandbox_id: str | None = None) -> None:
        def chosen() -> list[_Key]:
            return _keys_of(sandbox_id) if sandbox_id else list(self._backlog.waiting)

        await outcome(self._tasks.spawn(self._flush(chosen)))

    async def run(self) -> None:
        while True:
            await outcome(self._tasks.spawn(self._flush(self._due)))
            await asyncio.sleep(_BATCH_S)

    async def purge(self, owner: str) -> None:
        await self._keeper.settle()
        await self._keeper.repeat(functools.partial(trimming.purge, owner=owner))

    def _due(self) -> list[_Key]:
        since = time.time() - _SAMPLES_WAIT_S
        return [
            key
            for key, entries in self._backlog.waiting.items()
            if key[1] is not EntryKind.SAMPLE or entries[0].time < since
        ]

    async def _flush(self, choose: Callable[[], list[_Key]]) -> None:
        queued = self._lock.locked()
        async with self._lock:
            if queued and self._attempts.failing:
                return  # Or in an outage each caller would wait for the failures of all before it.
            with self._attempts.attempt():
                await self._write(choose())
            if self._attempts.failing:
                self._backlog.shed()

    async def _write(self, keys: list[_Key]) -> None:
        if self._assumed:
            await self._keeper.settle()
            async with changing(self._database) as db:
                await writing.assume_running(db, self._assumed)
            self._assumed = []
        while batch := self._batch or self._take(keys):
            self._batch, columns = batch, zip(*batch, strict=True)
            await self._database.value(ADD_BATCH, self._id, self._written + 1, *columns)
            self._batch, self._written = [], self._written + 1

    def _take(self, keys: list[_Key]) -> list[Chunk]:
        """Remove a batch's worth of `keys`, and return their entries."""
        batch: list[Chunk] = []
        count = 0
        while keys and count < _BATCH_ENTRIES:
            key = keys.pop()
            if entries := self._backlog.waiting.pop(key, None):
                batch += chunks_of(*key, entries)
                count += len(entries)
        return batch


def _keys_of(sandbox_id: str) -> list[_Key]:
    return [(sandbox_id, kind) for kind in EntryKind]
