"""The interface through which an API server uses an engine, in its own process or in another.

Every method is async, takes ids and plain values, and returns plain values. The annotations are
also the wire format: `engine.remote` checks each argument against them.
"""

import socket
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Annotated, Literal, NamedTuple, Protocol

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from engine.egress.messages import Decision, PostResult
from engine.errors import EngineError, Failure
from engine.history.entries import Process, ProcessEnd, ProcessStart
from engine.history.events import EventNumber, EventQuery, SandboxHistory
from engine.history.metering import SLOT_S, Activity, Period, PeriodUse, Totals
from engine.records import (
    Ceiling,
    Egress,
    EventRecord,
    JobRecord,
    OnTimeout,
    Options,
    SandboxRecord,
    Secret,
    State,
    TagAssignment,
    Template,
)
from engine.sandboxes.events import Event
from engine.sandboxes.quotas import DiskUse, Limits
from engine.sandboxes.sandbox import LogEntry, Sample
from engine.sandboxes.service import Spawns
from engine.store.repository import Place, SandboxQuery
from engine.templates.builds.log import BuildEntry
from engine.templates.builds.plans import BuildPlan
from engine.templates.catalog import Tagged
from engine.vm.machine import guest_refusal

LONGEST_S = 100 * 366 * 24 * 3600
# An owner's name goes into file names. This also rules out the engine's own two owners.
Owner = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}\Z")]
Seconds = Annotated[float, Meta(ge=0, le=LONGEST_S)]
Count = Annotated[int, Meta(ge=0, le=101)]
Size = Annotated[int, Meta(ge=0)]
UnixTime = Annotated[int, Meta(ge=0, le=2**37)]
Actor = Annotated[str, Meta(pattern=r"^[a-z0-9]{0,64}\Z")]  # The id of a key, or `OPERATOR`.


class SandboxStatus(msgspec.Struct, frozen=True):
    record: SandboxRecord
    as_of: int  # The number of the last event that it reflects.
    serving: bool = False  # It has a VM, and requests need not wait for a change to end.
    changing: bool = False
    stall: str | None = None
    damaged: bool = False
    elsewhere: bool = False  # Another node of the cluster has it.

    @property
    def paused(self) -> bool:
        return self.record.state is State.PAUSED

    def refusal(self, *, reading: bool) -> EngineError | None:
        """Return the error that a call into the guest must get now, if there is one."""
        return guest_refusal(self.stall, damaged=self.damaged, reading=reading)


class SandboxDetails(NamedTuple):
    status: SandboxStatus  # Its record has the network policy.
    uninspected_names: list[str]


class Connected(NamedTuple):
    record: SandboxRecord
    resumed: bool


class Forked(NamedTuple):
    """One child of a fork. Exactly one field is set."""

    record: SandboxRecord | None
    failure: Failure | None


class Note(NamedTuple):
    """A line for a sandbox's log. One above the level `info` also goes to the server's log."""

    sandbox_id: str
    time: Annotated[float, Meta(ge=0, le=2**34)]
    level: Literal["info", "warn"]
    message: Annotated[str, Meta(max_length=500)]


class ProcessNote(NamedTuple):
    sandbox_id: str
    entry: ProcessStart | ProcessEnd


class BuiltInStatus(NamedTuple):
    name: str
    state: str
    detail: str
    pooled: int


class BuildHistory(NamedTuple):
    jobs: list[JobRecord]  # Oldest first.
    spawns: dict[str, Spawns]  # By template.


class LogQuery(msgspec.Struct, frozen=True):
    """Selects entries of a build's log. `offset` counts only those that the rest selects."""

    levels: tuple[str, ...]
    limit: Count
    offset: Size = 0
    first_ms: int = 0
    last_ms: int = 2**62
    backward: bool = False


class Census(NamedTuple):
    running: int
    paused: int
    stalled: int
    memory_mib: int
    unfinished_builds: int


class EngineApi(Protocol):
    """A call that names something of another owner's raises `NotFound`.

    Records come back without their variables, secrets without their values, and sandboxes without
    their network policy, except from `describe`. A change that has begun runs to its end even if
    the call is cancelled, but the sandboxes of a cancelled create or fork are then killed.
    """

    async def create(
        self,
        owner: Owner,
        template: str,
        options: Options,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        by: Actor = "",
    ) -> SandboxRecord: ...

    async def describe(self, owner: Owner, sandbox_id: str) -> SandboxDetails: ...

    async def page(
        self, owner: Owner, query: SandboxQuery, after: Place | None, limit: Count
    ) -> list[SandboxStatus]: ...

    async def count_running(self, owner: Owner, query: SandboxQuery) -> int: ...

    async def connect(
        self,
        owner: Owner,
        sandbox_id: str,
        timeout_s: Seconds,
        reboot: bool = False,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        on_timeout: OnTimeout | None = None,
        by: Actor = "",
    ) -> Connected:
        """Make sure that the sandbox runs for at least `timeout_s`, resuming it if need be."""

    async def pause(
        self,
        owner: Owner,
        sandbox_id: str,
        memory: bool = True,
        strict: bool = False,
        by: Actor = "",
    ) -> None: ...

    async def fork(
        self, owner: Owner, sandbox_id: str, count: Count, timeout_s: Seconds, by: Actor = ""
    ) -> list[Forked]: ...

    async def snapshot(
        self, owner: Owner, sandbox_id: str, name: str | None, memory: bool = True
    ) -> Tagged: ...

    async def roll_back(self, owner: Owner, sandbox_id: str, snapshot: str) -> None: ...

    async def kill(self, owner: Owner, sandbox_id: str, by: Actor = "") -> None: ...

    async def kill_if_paused(self, owner: Owner, sandbox_id: str, before: float) -> bool: ...

    async def set_timeout(
        self, owner: Owner, sandbox_id: str, timeout_s: Seconds, only_extend: bool = False
    ) -> None: ...

    async def set_paused_retention(
        self,
        owner: Owner,
        sandbox_id: str,
        seconds: Annotated[int, Meta(ge=1, le=LONGEST_S)] | None,
    ) -> None: ...

    async def set_egress(self, owner: Owner, sandbox_id: str, egress: Egress) -> None: ...

    async def latest_samples(self, owner: Owner, sandbox_ids: list[str]) -> dict[str, Sample]: ...

    async def variables(self, owner: Owner, sandbox_id: str) -> dict[str, str]: ...

    # The history, which also knows the sandboxes that have ended.

    async def logs(self, owner: Owner, sandbox_id: str) -> list[LogEntry]: ...

    async def samples(self, owner: Owner, sandbox_id: str) -> list[Sample]: ...

    async def decisions(self, owner: Owner, sandbox_id: str) -> list[Decision]: ...

    async def processes(self, owner: Owner, sandbox_id: str) -> list[Process]: ...

    async def history(self, owner: Owner, sandbox_id: str) -> SandboxHistory: ...

    async def ended(
        self, owner: Owner, metadata: dict[str, str], after: Place | None, limit: Count
    ) -> list[SandboxHistory]:
        """Return ended sandboxes that have this metadata, by the time of their end and their id."""

    async def lifecycle_events(
        self, owner: Owner, query: EventQuery, limit: Count
    ) -> list[EventRecord]: ...

    async def next_lifecycle_events(self, owner: Owner, after: EventNumber) -> list[EventRecord]:
        """Wait until there are events with numbers above `after`, and return the first few."""

    async def activity(
        self,
        owner: Owner,
        start: Annotated[UnixTime, Meta(multiple_of=SLOT_S)],
        steps: Annotated[int, Meta(ge=0, le=5000)],
        step_s: Annotated[int, Meta(ge=1, le=2**32, multiple_of=SLOT_S)],
    ) -> list[Activity]: ...

    async def usage(self, since: UnixTime, until: UnixTime, period: Period) -> list[PeriodUse]:
        """Return every owner's use in the hours that begin from `since` and before `until`."""

    async def totals(self, owners: list[Owner]) -> dict[str, Totals]: ...

    async def post(
        self, owner: Owner, url: str, headers: dict[str, str], body: bytes
    ) -> PostResult:
        """Send an HTTP POST from the egress gateway, under the floor that sandboxes obey."""

    # Traffic to a sandbox names no owner. The caller checks the sandbox's own tokens.

    async def find(self, sandbox_id: str) -> SandboxStatus | None: ...

    async def reach(self, sandbox_id: str) -> SandboxStatus:
        """Wait for any change under way, and resume the sandbox if it wakes on traffic."""

    async def guest_socket(self, sandbox_id: str, machine_id: str) -> socket.socket:
        """Return a new TCP socket that can connect to this VM, and to nothing outside it."""

    async def add_notes(self, notes: list[Note]) -> None: ...

    async def add_processes(self, notes: list[ProcessNote]) -> None: ...

    def events(self, after: int) -> AsyncGenerator[Event]:
        """Yield every event that follows the one with this number."""

    # Templates and snapshots.

    async def template(self, owner: Owner, name: str) -> Template: ...

    async def own_templates(self, owner: Owner) -> list[Template]:
        """Return the owner's templates, without those that hold only snapshots."""

    async def public_templates(self) -> list[Template]:
        """Return the built-in templates that this server offers, and then the shared ones."""

    async def built_in_statuses(self) -> list[BuiltInStatus]: ...

    async def snapshots(
        self, owner: Owner, source: str, name: str, after: Place | None, limit: Count
    ) -> list[Tagged]:
        """Return snapshots, newest first. `source` and `name` are filters unless they are empty."""

    async def assign_tags(self, owner: Owner, target: str, tags: list[str]) -> str:
        """Point these tags at the build that `target` names, and return that build's id."""

    async def tag_history(self, owner: Owner, name: str) -> list[TagAssignment]:
        """Return where the template's tags point, and where they pointed before, newest first."""

    async def remove_tags(self, owner: Owner, name: str, tags: list[str]) -> None: ...

    async def delete_template(self, owner: Owner, name: str) -> None: ...

    async def publish(self, owner: Owner, template: str, name: str) -> Template: ...

    async def unpublish(self, name: str) -> None: ...

    # Builds.

    async def request_build(
        self,
        owner: Owner,
        name: str,
        tags: list[str],
        vcpus: int | None,
        memory_mib: int | None,
        ceiling: Ceiling,
        min_free_disk_mib: Annotated[int, Meta(ge=0, le=2**20)],
    ) -> JobRecord: ...

    async def has_upload(self, owner: Owner, template: str, label: str) -> bool: ...

    async def store_upload(
        self, owner: Owner, label: str, size: Size, content: AsyncIterable[bytes]
    ) -> None: ...

    async def start_build(
        self, owner: Owner, build_id: str, plan: BuildPlan, key: str | None = None
    ) -> None: ...

    async def abandon_build(self, owner: Owner, build_id: str, reason: str) -> None: ...

    async def build(self, owner: Owner, build_id: str) -> JobRecord: ...

    async def build_log(self, owner: Owner, build_id: str, query: LogQuery) -> list[BuildEntry]: ...

    async def build_history(self, owner: Owner) -> BuildHistory: ...

    async def clear_build_cache(self) -> int:
        """Return how many bytes that freed."""

    # Secrets.

    async def create_secret(
        self, owner: Owner, name: str, value: str, metadata: dict[str, str], random_handle: bool
    ) -> Secret: ...

    async def update_secret(
        self, owner: Owner, name: str, value: str, metadata: dict[str, str] | None
    ) -> Secret: ...

    async def delete_secret(self, owner: Owner, name: str) -> None: ...

    async def secret(self, owner: Owner, name: str) -> Secret: ...

    async def secrets(self, owner: Owner) -> list[Secret]: ...

    # Limits and totals.

    async def set_limits(self, owner: Owner, limits: Limits) -> None:
        """Set an owner's limits until the engine stops. The caller is the one that stores them."""

    async def halt(self, owner: Owner) -> None:
        """Pause the sandboxes and cancel the builds of an owner whose limits suspend it."""

    async def erase(self, owner: Owner) -> None:
        """Delete all that a suspended owner has, apart from the record of its usage."""

    async def census(self, owners: list[Owner]) -> dict[str, Census]: ...

    async def vcpus_in_use(self, owners: list[Owner]) -> dict[str, int]: ...

    async def disk_use(self, owner: Owner) -> DiskUse: ...

    async def free_mib(self) -> int: ...


def snapshot_place(snapshot: Tagged) -> Place:
    """Return what `snapshots` orders by. A cursor that lacks the tag skips to the next snapshot."""
    return snapshot.build.created_at, f"{snapshot.template.id}:{snapshot.tag}"


def brief(record: SandboxRecord) -> SandboxRecord:
    """Return a record as `EngineApi` hands it out."""
    return replace(
        record,
        options=replace(record.options, egress=Egress()),
        environment=replace(record.environment, variables={}, start="", launch=None),
    )
