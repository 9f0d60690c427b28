"""The interface to wherever the engine's records are kept."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from engine.records import (
    EventRecord,
    JobRecord,
    Layer,
    Loss,
    SandboxRecord,
    Secret,
    State,
    Template,
)

Record = SandboxRecord | Template | Secret | Loss | JobRecord | Layer | EventRecord
Kind = TypeVar("Kind", SandboxRecord, Template, Secret, Loss, JobRecord, Layer, EventRecord)
Place = tuple[float, str]  # A sandbox's start time and id, by which lists are ordered.


class SandboxQuery(msgspec.Struct, frozen=True):
    """Selects sandboxes by every field that is set. A suspended sandbox counts as not paused."""

    paused: bool | None = None
    metadata: dict[str, str] = {}
    template_id: str | None = None
    started_since: float | None = None
    ascending: bool = False

    def matches(self, record: SandboxRecord) -> bool:
        # Rounded as clients are shown it, so that a sandbox's own start time includes it.
        started_at = round(record.started_at, 6)
        return (
            self.paused in (None, record.state is State.PAUSED)
            and self.metadata.items() <= record.options.metadata.items()
            and self.template_id in (None, record.template_id)
            and (self.started_since is None or started_at >= self.started_since)
        )


class Usage(NamedTuple):
    """One owner's totals. `windows` counts each distinct piece of its charged checkpoints once."""

    paused: int = 0
    windows: int = 0


class Put(NamedTuple):
    record: Record


class Delete(NamedTuple):
    kind: type[Record]
    id: str


class Charge(NamedTuple):
    """Adds the windows of a checkpoint that the owner uses to its usage, unless they are in it."""

    owner: str
    checkpoint_id: str
    windows: Sequence[int]


class Refund(NamedTuple):
    """Takes a charge back, unless the owner uses the checkpoint again by now."""

    owner: str
    checkpoint_id: str


class Forget(NamedTuple):
    """Deletes the oldest events, which have these ids, once the history has taken them over."""

    event_ids: Sequence[str]


Change = Put | Delete | Charge | Refund | Forget


class Repository(Protocol):
    """Apart from `load` and `verify`, no call reads all the records.

    A call that fails raises `HostError`, or `StoreFull` if there is no room for a change.
    """

    async def get(self, kind: type[Kind], key: str) -> Kind | None: ...

    async def load(self, kind: type[Kind]) -> list[Kind]:
        """Return every record of a kind, in the order in which they were first put."""

    async def commit(self, *changes: Change) -> None:
        """Apply all of the changes or none. They are durable when this returns."""

    async def page(
        self, owner: str, query: SandboxQuery, after: Place | None, limit: int
    ) -> list[SandboxRecord]:
        """Return the owner's matching sandboxes that follow `after`, newest first by default."""

    async def unpaused(self) -> list[SandboxRecord]:
        """Return every owner's running and suspended sandboxes."""

    async def overdue(self, now: float, limit: int) -> list[str]:
        """Return the ids of paused sandboxes whose deadline has come, earliest first."""

    async def events(self, limit: int) -> list[EventRecord]:
        """Return the oldest events that have not been forgotten, in the order of their commits."""

    async def referenced(self, checkpoint_ids: Collection[str]) -> set[str]:
        """Return those of these checkpoints that a sandbox, a template or a layer names."""

    async def usage(self, owner: str) -> Usage: ...

    async def unsettled(self, owner: str, ignoring: Collection[str], limit: int) -> dict[str, bool]:
        """Return the checkpoints that need a `Charge` (as True) or a `Refund` (as False)."""

    async def verify(self) -> None:
        """Look for damage in everything that is stored. This can take seconds."""

    async def close(self) -> None: ...
