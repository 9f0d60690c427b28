"""MicroVM sandboxes, whatever API is put in front of them. This module is the public API."""

from engine.config import EngineConfig, Throughput, VmmChoice
from engine.egress.messages import Decision
from engine.egress.validation import make_egress, make_egress_config
from engine.egress.vault import RANDOM_HANDLE_PREFIX
from engine.errors import (
    AlreadyExists,
    CheckpointUnusable,
    EngineError,
    GuestPaused,
    GuestRefusal,
    GuestUnavailable,
    GuestUnresponsive,
    HostError,
    HostFull,
    InvalidRequest,
    NotFound,
    PortClosed,
    SandboxDamaged,
    SandboxPaused,
    SandboxStalled,
    ShuttingDown,
    StepFailed,
    StoreFull,
    TemplateMissing,
    TemplateNotReady,
)
from engine.guest.client import Guest, ProcessEvent
from engine.host import hardware
from engine.host.network import isolate
from engine.local import Engine, open_engine
from engine.records import (
    BUILT_IN,
    DEFAULT_TAG,
    SHARED,
    Build,
    Ceiling,
    Egress,
    Environment,
    Ingress,
    Injection,
    JobRecord,
    JobStatus,
    OnTimeout,
    Options,
    SandboxRecord,
    Secret,
    SecretReference,
    State,
    Template,
)
from engine.sandboxes.quotas import Limits
from engine.sandboxes.sandbox import LogEntry, Sample, Sandbox
from engine.sandboxes.service import SavedUnresponsive
from engine.store.database import Database
from engine.store.directory import DirectoryInUse, claim_directory
from engine.store.files import read_or_make_key, write_durably
from engine.store.manifest import Checkpoint
from engine.templates.builds import plans
from engine.templates.builds.log import BuildEntry
from engine.templates.builds.service import DEFAULT_SHAPE
from engine.templates.catalog import Reference, Tagged, checked_tags
from engine.templates.recipes import Recipe, build_disk
from engine.util import buffering as buffers
from engine.util.certificates import issue_certificate, make_ca, public_part
from engine.util.hop_by_hop import Headers, end_to_end
from engine.util.tasks import Tasks
from engine.vm.bare import BareHost, BareVm, add_paused_records
from engine.vm.drivers.selection import Backend, choose_backend
from engine.vm.requirements import Finding, check_host
from envd import build_tasks, wire

# isort: split
from engine import _moved as _moved

__all__ = [
    "BUILT_IN",
    "DEFAULT_SHAPE",
    "DEFAULT_TAG",
    "RANDOM_HANDLE_PREFIX",
    "SHARED",
    "AlreadyExists",
    "Backend",
    "BareHost",
    "BareVm",
    "Build",
    "BuildEntry",
    "Ceiling",
    "Checkpoint",
    "CheckpointUnusable",
    "Database",
    "Decision",
    "DirectoryInUse",
    "Egress",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Environment",
    "Finding",
    "Guest",
    "GuestPaused",
    "GuestRefusal",
    "GuestUnavailable",
    "GuestUnresponsive",
    "Headers",
    "HostError",
    "HostFull",
    "Ingress",
    "Injection",
    "InvalidRequest",
    "JobRecord",
    "JobStatus",
    "Limits",
    "LogEntry",
    "NotFound",
    "OnTimeout",
    "Options",
    "PortClosed",
    "ProcessEvent",
    "Recipe",
    "Reference",
    "Sample",
    "Sandbox",
    "SandboxDamaged",
    "SandboxPaused",
    "SandboxRecord",
    "SandboxStalled",
    "SavedUnresponsive",
    "Secret",
    "SecretReference",
    "ShuttingDown",
    "State",
    "StepFailed",
    "StoreFull",
    "Tagged",
    "Tasks",
    "Template",
    "TemplateMissing",
    "TemplateNotReady",
    "Throughput",
    "VmmChoice",
    "add_paused_records",
    "buffers",
    "build_disk",
    "build_tasks",
    "check_host",
    "checked_tags",
    "choose_backend",
    "claim_directory",
    "end_to_end",
    "hardware",
    "isolate",
    "issue_certificate",
    "make_ca",
    "make_egress",
    "make_egress_config",
    "open_engine",
    "plans",
    "public_part",
    "read_or_make_key",
    "wire",
    "write_durably",
]
