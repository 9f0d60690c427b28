"""The engine's records. They are stored as JSON, so give new fields defaults and rename none."""

import base64
import enum
import secrets
import uuid
from typing import Literal

import msgspec

from engine.errors import InvalidRequest

MAX_VCPUS = 32
MIN_MEMORY_MIB = 128
DEFAULT_TAG = "default"
BUILT_IN = ""  # The owner of the built-in templates.
SHARED = "*"  # The owner of what the operator has published to every team.
OPERATOR = "operator"  # Stands where the id of a key would, when the operator made a request.


def new_id(prefix: str = "") -> str:
    """Return a random id. It has only lower-case letters and digits, to fit hosts and paths."""
    return prefix + base64.b32encode(secrets.token_bytes(15))[:20].decode().lower()


class Shape(msgspec.Struct, frozen=True):
    vcpus: int
    memory_mib: int

    def __str__(self) -> str:
        return f"{self.vcpus} vCPUs and {self.memory_mib} MiB"

    def resized(self, vcpus: int | None, memory_mib: int | None) -> "Shape":
        vcpus = self.vcpus if vcpus is None else vcpus
        memory_mib = self.memory_mib if memory_mib is None else memory_mib
        if not 1 <= vcpus <= MAX_VCPUS or (vcpus > 1 and vcpus % 2):
            raise InvalidRequest(f"the CPU count must be 1 or an even number up to {MAX_VCPUS}")
        if memory_mib < MIN_MEMORY_MIB or memory_mib % 2:
            raise InvalidRequest(f"memory must be an even number of MiB, at least {MIN_MEMORY_MIB}")
        return Shape(vcpus, memory_mib)


class State(enum.StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    SUSPENDED = "suspended"  # Saved as the server stopped, to run again when it starts.


class OnTimeout(enum.StrEnum):
    KILL = "kill"
    PAUSE = "pause"
    PAUSE_DISK = "pause_disk"


class Ingress(msgspec.Struct, frozen=True):
    public: bool = True
    expose_loopback: bool = True
    host_mask: str | None = None
    tls_ports: tuple[int, ...] = ()


class SecretReference(msgspec.Struct, frozen=True):
    handle: str


class Injection(msgspec.Struct, frozen=True):
    """A header that the gateway sets. A `trigger` limits it to requests that send that value."""

    header: str
    parts: list[str | SecretReference]
    trigger: str | None = None


class ProxyTls(msgspec.Struct, frozen=True):
    server_name: str = ""
    ca: str = ""  # PEM certificates, which replace the host's trust.


class EgressProxy(msgspec.Struct, frozen=True):
    """A sandbox's own SOCKS5 proxy. A stored one has its password only in sealed form."""

    host: str
    port: int
    username: str = ""
    password: str = ""
    sealed_password: bytes = b""
    tls: ProxyTls | None = None

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def __repr__(self) -> str:
        return f"EgressProxy({self.address})"


class Egress(msgspec.Struct, frozen=True):
    """A network policy. `make_egress` splits `allow` into `allow_networks` and `allow_names`."""

    allow_internet: bool | None = None
    allow: list[str] = []
    allow_networks: list[str] = []
    allow_names: list[str] = []
    deny_networks: list[str] = []
    dns_servers: list[str] | None = None
    rules: dict[str, list[Injection]] = {}
    proxy: EgressProxy | None = None


class Launch(msgspec.Struct, frozen=True):
    """A template's start command, and the command that succeeds once that is ready."""

    start: str
    ready: str
    user: str
    workdir: str


class Environment(msgspec.Struct, frozen=True):
    """The default user, directory and variables of commands, and what runs after a boot."""

    user: str = "root"
    workdir: str = ""
    variables: dict[str, str] = {}
    start: str = ""  # Run as root after each boot, to start its services.
    launch: Launch | None = None  # Run after `start`.
    authority: str = ""  # The egress CA that its disk trusts.
    guarded_ports: tuple[int, ...] = ()  # Ports whose servers run any code, so they need a token.


class Options(msgspec.Struct, frozen=True):
    """The creator's choices, which forks inherit."""

    timeout_s: float
    variables: dict[str, str] = {}
    metadata: dict[str, str] = {}
    on_timeout: OnTimeout = OnTimeout.KILL
    auto_resume: bool = False
    paused_retention_s: int | None = None
    ingress: Ingress = Ingress()
    egress: Egress = Egress()


class SandboxRecord(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    owner: str
    template_id: str
    template_name: str | None
    options: Options
    environment: Environment
    shape: Shape
    disk_mib: int
    state: State
    # A paused sandbox resumes from this. A running one's next checkpoint is compared with it.
    checkpoint_id: str
    machine_id: str | None = None
    started_at: float
    # When a running or suspended sandbox times out, or when a paused one is deleted, if ever.
    deadline: float | None
    paused_at: float | None = None
    has_memory: bool = True
    unresponsive_at_pause: bool = False
    damaged: bool = False  # The host has lost a write to its disk.
    build_id: str = ""
    running_since: float | None = None  # Unlike `started_at`, a restart of the server moves this.

    @property
    def wakes_on_traffic(self) -> bool:
        return self.options.auto_resume and self.has_memory


class BootSetup(msgspec.Struct, frozen=True):
    """What is done to a template's booted disk, besides starting its services."""

    files: dict[str, str] = {}
    script: str = ""  # Run as root, before the services.
    warm_up: str = ""  # Run as the default user, after them.


class Ceiling(msgspec.Struct, frozen=True):
    """The most that a template's sandboxes may ask for."""

    vcpus: int | None = None
    memory_mib: int | None = None

    def check(self, shape: Shape) -> None:
        if self.vcpus is not None and shape.vcpus > self.vcpus:
            raise InvalidRequest(f"{shape.vcpus} CPUs is over the template's {self.vcpus}")
        if self.memory_mib is not None and shape.memory_mib > self.memory_mib:
            raise InvalidRequest(f"{shape.memory_mib} MiB is over the template's {self.memory_mib}")


def new_build_id() -> str:
    return str(uuid.uuid4())


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """What one tag of a template starts from: a sandbox's snapshot, or a disk to be booted."""

    id: str
    checkpoint_id: str
    shape: Shape
    disk_mib: int
    environment: Environment
    created_at: float
    tagged_at: float
    ceiling: Ceiling = Ceiling()
    source_sandbox: str | None = None  # Set only for a snapshot, which lacks the fields below.
    recipe_key: str | None = None  # Identifies the recipe of a built-in template's disk.
    furnishing: BootSetup = BootSetup()
    # The memory checkpoints made so far, oldest first, by shape and platform.
    booted: dict[str, str] = {}


class TagAssignment(msgspec.Struct, frozen=True):
    tag: str
    build_id: str
    tagged_at: float
    built_at: float


class Template(msgspec.Struct, frozen=True, kw_only=True):
    """A named set of builds, by tag. It has none while it is built for the first time."""

    id: str
    owner: str
    name: str | None
    created_at: float
    builds: dict[str, Build]
    past_tags: list[TagAssignment] = []  # Where its tags pointed before, oldest first.

    @property
    def current_tags(self) -> list[TagAssignment]:
        return [
            TagAssignment(tag, build.id, build.tagged_at, build.created_at)
            for tag, build in self.builds.items()
        ]

    @property
    def checkpoint_ids(self) -> set[str]:
        builds = self.builds.values()
        return {name for each in builds for name in (each.checkpoint_id, *each.booted.values())}


class JobStatus(enum.StrEnum):
    WAITING = "waiting"
    BUILDING = "building"
    READY = "ready"
    ERROR = "error"


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One try at building a template. If it succeeds, its `Build` has the same id."""

    id: str
    owner: str
    template_id: str
    tags: list[str]
    shape: Shape
    ceiling: Ceiling
    min_free_disk_mib: int
    status: JobStatus
    created_at: float
    updated_at: float
    error: str | None = None
    failed_step: str | None = None

    @property
    def finished(self) -> bool:
        return self.status in (JobStatus.READY, JobStatus.ERROR)


class Layer(msgspec.Struct, frozen=True, kw_only=True):
    """The disk after one step of a build. `id` is a hash of all that went into it."""

    id: str
    owner: str
    checkpoint_id: str
    added_bytes: int
    used_at: float
    depth: int
    variables: dict[str, str] = {}  # The variables of a pulled image.
    user: str = ""  # The account that the step found or made.


class Secret(msgspec.Struct, frozen=True, kw_only=True):
    """A secret, which rules name by `handle`. `ciphertext` is a nonce, then AES-GCM's output."""

    id: str
    owner: str
    name: str
    handle: str
    version: int
    metadata: dict[str, str]
    created_at: float
    updated_at: float
    ciphertext: bytes


class Loss(msgspec.Struct, frozen=True):
    """Why a sandbox ended without being asked to."""

    id: str
    owner: str
    reason: str


EventKind = Literal["created", "updated", "paused", "resumed", "checkpointed", "killed"]
Reason = Literal[
    "request", "admin", "timeout", "retention", "lost", "abandoned", "traffic", "server_stop",
    "server_start", "damage", "drain",
]  # fmt: skip
END_REASONS: dict[Reason, str] = {
    "request": "a client killed it",
    "admin": "the operator killed it",
    "timeout": "its timeout passed",
    "retention": "its retention as a paused sandbox passed",
    "lost": "its VM was lost",
    "abandoned": "the client that asked for it had left",
}


class Cause(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why a sandbox changed. `by` is the id of the key that asked, or `OPERATOR`."""

    reason: Reason = "request"
    by: str = ""
    detail: str = ""
    forks: tuple[str, ...] = ()  # The ids that a fork's copies get, if they start.

    @classmethod
    def asked(cls, by: str, detail: str = "") -> "Cause":
        return cls("admin" if by == OPERATOR else "request", by, detail)


REQUEST = Cause()
FORK_OF = "a fork of "  # With the parent's id, this is the detail of a fork's first event.


class LifecycleEvent(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One change of a sandbox. A run lasts from a create or a resume to a pause or the end."""

    time: float
    kind: EventKind
    cause: Cause = REQUEST
    shape: Shape
    run_started_at: float
    run_ended_at: float | None = None  # None during a run, or if nobody saw it end.
    ends_run: bool = False
    deadline: float | None = None  # Set if this event is a change of the timeout.


class SandboxSummary(msgspec.Struct, frozen=True):
    """What never changes about a sandbox, and may outlive it."""

    id: str
    template_id: str
    template_name: str | None
    build_id: str
    disk_mib: int
    metadata: dict[str, str]


class EventRecord(msgspec.Struct, frozen=True):
    """An event with its sandbox. It gets its number when it enters the history."""

    id: str
    owner: str
    sandbox: SandboxSummary
    event: LifecycleEvent
    number: int = 0
