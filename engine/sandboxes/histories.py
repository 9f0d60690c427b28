"""Joins the stored history with what is known of the sandboxes that still exist."""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from engine.egress.messages import Decision
from engine.errors import NotFound
from engine.history import events
from engine.history.entries import Entry, EntryKind, LogEntry, Process, Sample, pair_processes
from engine.history.events import EventQuery, SandboxHistory
from engine.history.interfaces import Reading
from engine.records import EventRecord, SandboxRecord
from engine.sandboxes.index import SandboxIndex
from engine.sandboxes.service import Sandboxes

_DROPPED = "some entries were dropped, since the history is limited in size"


class StoredHistories:
    """`load_record` takes an owner and a sandbox's id, and raises `NotFound` if it has ended."""

    def __init__(
        self, reading: Reading | None, load_record: Callable[[str, str], Awaitable[SandboxRecord]]
    ) -> None:
        self._stored, self._load_record = reading, load_record

    async def of(self, owner: str, sandbox_id: str) -> SandboxHistory:
        try:
            record = await self._load_record(owner, sandbox_id)
        except NotFound:
            kept = self._stored and await self._stored.of(owner, sandbox_id)
            if kept and kept.latest.kind == "killed":
                return kept
            raise
        now = events.describe(record, "updated")
        kept = self._stored and await self._stored.of(owner, sandbox_id)
        return (kept or SandboxHistory(now.sandbox, None, now.event))._replace(latest=now.event)

    async def lifecycle_events(
        self, owner: str, query: EventQuery, limit: int
    ) -> list[EventRecord]:
        found = await self._stored.events(owner, query, limit) if self._stored else []
        if not found and query.sandbox_id is not None:
            await self.of(owner, query.sandbox_id)  # It raises for an unknown sandbox.
        return found

    async def logs(self, owner: str, sandbox_id: str) -> list[LogEntry]:
        entries, dropped = await self._entries(owner, sandbox_id, EntryKind.LOG)
        entries.sort(key=lambda entry: entry.time)
        if dropped:
            entries.append(LogEntry(_last_time(entries), "warn", _DROPPED.capitalize()))
        return entries

    async def samples(self, owner: str, sandbox_id: str) -> list[Sample]:
        return (await self._entries(owner, sandbox_id, EntryKind.SAMPLE))[0]

    async def decisions(self, owner: str, sandbox_id: str) -> list[Decision]:
        entries, dropped = await self._entries(owner, sandbox_id, EntryKind.DECISION)
        if dropped:
            moment = _last_time(entries)
            entries.append(Decision(moment, "dropped", False, "audit_limit", detail=_DROPPED))
        return entries

    async def processes(self, owner: str, sandbox_id: str) -> list[Process]:
        return pair_processes((await self._entries(owner, sandbox_id, EntryKind.PROCESS))[0])

    async def _entries(
        self, owner: str, sandbox_id: str, kind: EntryKind
    ) -> tuple[list[Any], bool]:
        if self._stored and (kept := await self._stored.entries(owner, sandbox_id, kind)):
            return kept
        await self._load_record(owner, sandbox_id)
        return [], False


class Histories(StoredHistories):
    """A sandbox that `stored` lacks still has its newest entries in memory."""

    def __init__(self, sandboxes: Sandboxes, index: SandboxIndex, stored: Reading | None) -> None:
        async def load_record(owner: str, sandbox_id: str) -> SandboxRecord:
            return (await sandboxes.load(owner, sandbox_id)).record

        super().__init__(stored, load_record)
        self._sandboxes, self._index = sandboxes, index

    def add(self, sandbox_id: str, entry: Entry) -> None:
        if sandbox := self._index.in_memory(sandbox_id):
            sandbox.remember(entry)
        elif self._stored:  # Entries from another process are a little late, so it may have ended.
            self._stored.recorder.add(sandbox_id, entry)

    async def _entries(
        self, owner: str, sandbox_id: str, kind: EntryKind
    ) -> tuple[list[Any], bool]:
        stored = self._stored
        # While nothing is recorded, what was stored earlier is out of date for a live sandbox.
        current = stored and (stored.recorder.enabled or not self._index.in_memory(sandbox_id))
        if stored and current and (kept := await stored.entries(owner, sandbox_id, kind)):
            return kept
        sandbox = await self._sandboxes.load(owner, sandbox_id)
        newest: dict[EntryKind, Iterable[Any]] = {
            EntryKind.LOG: sandbox.logs,
            EntryKind.SAMPLE: sandbox.samples,
            EntryKind.DECISION: sandbox.decisions,
        }
        return list(newest.get(kind, ())), False


def _last_time(entries: list[Entry]) -> float:
    return entries[-1].time if entries else time.time()
