"""What the engine needs of a history, whether one machine keeps it or a cluster does."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from engine.history.entries import Entry, EntryKind
from engine.history.events import EventQuery, SandboxHistory
from engine.history.metering import Activity, Period, PeriodUse, Totals
from engine.records import EventRecord, SandboxRecord
from engine.store.repository import Change, Place


class Recording(Protocol):
    @property
    def enabled(self) -> bool: ...

    async def commit(self, change: Change, event: EventRecord) -> None:
        """Commit a change to the repository, and its event with it."""

    def add(self, sandbox_id: str, entry: Entry) -> None:
        """Keep an entry of a sandbox whose first event has been committed."""

    def assume_running(self, records: Iterable[SandboxRecord]) -> None:
        """Take note of the sandboxes that ran on while the server was down."""

    async def flush(self, *, sandbox_id: str | None = None) -> None:
        """Write all that is waiting, or at least this sandbox's part. A failure is only logged."""

    async def run(self) -> None:
        """Write in batches, until cancelled."""

    async def purge(self, owner: str) -> None:
        """Delete an owner's history. Its usage stays."""


class Reading(Protocol):
    """An answer includes all that happened before the question, and only the owner's."""

    @property
    def recorder(self) -> Recording: ...

    async def of(self, owner: str, sandbox_id: str) -> SandboxHistory | None: ...

    async def ended(
        self, owner: str, metadata: Mapping[str, str], after: Place | None, limit: int
    ) -> list[SandboxHistory]:
        """Return ended sandboxes with this metadata, the latest to end first."""

    async def events(self, owner: str, query: EventQuery, limit: int) -> list[EventRecord]: ...

    async def next_events(self, owner: str, after: int) -> list[EventRecord]:
        """Wait until the owner has events with numbers above `after`, and return the first few."""

    async def entries(
        self, owner: str, sandbox_id: str, kind: EntryKind
    ) -> tuple[list[Any], bool] | None:
        """Return the entries and whether any were dropped, or None for an unknown sandbox."""

    async def activity(self, owner: str, start: int, steps: int, step_s: int) -> list[Activity]: ...

    async def usage(self, since: int, until: int, period: Period) -> list[PeriodUse]: ...

    async def totals(self, owners: list[str]) -> dict[str, Totals]: ...
