"""MicroVM sandboxes, whatever API is put in front of them. This module is the public API."""

from engine.assembly import Engine, open_engine
from engine.catalog import Reference, Tagged
from engine.config import EngineConfig, VmmChoice
from engine.errors import (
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
    SandboxPaused,
    ShuttingDown,
    StoreFull,
)
from engine.guest.client import Guest, ProcessEvent
from engine.images.recipes import Recipe, build_disk
from engine.records import Egress, Ingress, OnTimeout, Options, SandboxRecord, State
from engine.requirements import Finding, check_host
from engine.sandbox import LogEntry, Sample, Sandbox
from engine.sandboxes import SavedUnresponsive
from engine.store.database import Database
from engine.store.directory import DirectoryInUse, claim_directory
from engine.store.files import read_or_make_key, write_durably
from engine.tasks import Tasks
from engine.vmm.selection import Backend, choose_backend
from envd import wire

__all__ = [
    "Backend",
    "CheckpointUnusable",
    "Database",
    "DirectoryInUse",
    "Egress",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Finding",
    "Guest",
    "GuestPaused",
    "GuestRefusal",
    "GuestUnavailable",
    "GuestUnresponsive",
    "HostError",
    "HostFull",
    "Ingress",
    "InvalidRequest",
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
    "SandboxPaused",
    "SandboxRecord",
    "SavedUnresponsive",
    "ShuttingDown",
    "State",
    "StoreFull",
    "Tagged",
    "Tasks",
    "VmmChoice",
    "build_disk",
    "check_host",
    "choose_backend",
    "claim_directory",
    "open_engine",
    "read_or_make_key",
    "wire",
    "write_durably",
]
