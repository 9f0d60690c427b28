"""Finds the one `Sandbox` object of each id, and keeps few of them in memory."""

import asyncio
import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator

from engine.records import SandboxRecord
from engine.sandboxes.events import EventLog
from engine.sandboxes.sandbox import Keep, Sandbox, keep_nothing
from engine.store.repository import Place as Place
from engine.store.repository import SandboxQuery
from engine.store.tables import Tables

RECENTLY_PAUSED = 1000  # This many stay in memory, with their newest logs and metrics.


class SandboxIndex:
    """Holds the sandboxes that are not paused, and the most recently paused ones.

    Any other is read from `tables` when it is needed, and stays in memory while it is in use.
    """

    def __init__(
        self, sandboxes: Iterable[Sandbox], tables: Tables | None = None, keep: Keep = keep_nothing
    ) -> None:
        self.by_id: dict[str, Sandbox] = {}  # Those that are not paused.
        self.running = collections.defaultdict[str, set[Sandbox]](set)  # With a VM, by owner.
        self.unrecorded_ends: set[str] = set()  # Their records could not be deleted yet.
        self.events = EventLog()
        self.cut_off = False  # A cluster's node cannot reach its database.
        self._tables, self._keep = tables, keep
        self._recently_paused = collections.OrderedDict[str, Sandbox]()
        self._in_memory = weakref.WeakValueDictionary[str, Sandbox]()
        self._loading = weakref.WeakValueDictionary[str, asyncio.Lock]()
        for sandbox in sandboxes:
            self.put(sandbox)

    def expect(self, sandbox: Sandbox) -> None:
        """Register a sandbox. A new one needs that before its record, which others read at once."""
        self._in_memory[sandbox.id], sandbox.keep = sandbox, self._keep

    def put(self, sandbox: Sandbox) -> None:
        """Add a sandbox, or take note that its record has changed."""
        self.remove(sandbox)
        self.expect(sandbox)
        (self._recently_paused if sandbox.paused else self.by_id)[sandbox.id] = sandbox
        if self._tables and len(self._recently_paused) > RECENTLY_PAUSED:
            self._recently_paused.popitem(last=False)

    def remove(self, sandbox: Sandbox) -> None:
        for held in (self.by_id, self._recently_paused, self._in_memory):
            held.pop(sandbox.id, None)
        self.events.changed(sandbox.id)

    def exclusive(
        self, sandbox: Sandbox, *, even_if_suspended: bool = False
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold the sandbox's lock. A cluster's node also claims one that is not running.

        A suspended sandbox is on its way to another node, and most changes must wait for that.
        """
        return sandbox.lock

    def require_resumable(self, sandbox: Sandbox) -> None:
        """Raise an error if a cluster's node must not resume the sandbox now."""

    def in_memory(self, sandbox_id: str) -> Sandbox | None:
        return self._in_memory.get(sandbox_id)

    async def load(self, sandbox_id: str) -> Sandbox | None:
        if (sandbox := self.in_memory(sandbox_id)) or self._tables is None:
            return sandbox
        # Only a loaded sandbox can change, so with one reader at a time no record is read stale.
        async with self._loading.setdefault(sandbox_id, asyncio.Lock()):
            if sandbox := self.in_memory(sandbox_id):
                return sandbox
            return self._sandbox_of(await self._tables.repository.get(SandboxRecord, sandbox_id))

    async def page(
        self, owner: str, query: SandboxQuery, after: Place | None, limit: int
    ) -> list[SandboxRecord]:
        assert self._tables
        ended = set(self.unrecorded_ends)
        records = await self._tables.repository.page(owner, query, after, limit + len(ended))
        return [each for each in records if each.id not in ended][:limit]

    def find(self, sandbox_id: str) -> Sandbox | None:
        """Do what `load` does, for a caller that cannot await."""
        if (sandbox := self.in_memory(sandbox_id)) or self._tables is None:
            return sandbox
        return self._sandbox_of(self._tables.sandboxes.get(sandbox_id))

    def owned_by(self, owner: str, after: Place | None, ascending: bool) -> Iterator[Sandbox]:
        """Yield what `page` would, for a caller that cannot await."""
        if self._tables:
            records = self._tables.sandboxes.owned_by(owner, after, ascending)
            return filter(None, map(self._sandbox_of, records))
        owned = (each for each in self._in_memory.values() if each.record.owner == owner)
        places = {(each.record.started_at, each.id): each for each in owned}
        later = (
            each for each in places if not after or (each > after if ascending else each < after)
        )
        return (places[each] for each in sorted(later, reverse=not ascending))

    def _sandbox_of(self, record: SandboxRecord | None) -> Sandbox | None:
        if record is None or record.id in self.unrecorded_ends:
            return None
        sandbox = self.in_memory(record.id) or Sandbox(record)
        self.expect(sandbox)
        return sandbox
