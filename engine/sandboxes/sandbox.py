"""A sandbox as the running server knows it."""

import asyncio
import collections
import logging
import time
from typing import NamedTuple

from engine.egress.messages import Decision
from engine.records import SandboxRecord, State
from engine.sandboxes.lifecycle import Phase
from engine.vm.machine import Machine

_MAX_LOG_ENTRIES = 500
_MAX_LOG_CHARS = 500
MAX_SAMPLES = 720
MAX_DECISIONS = 2000
_LEVELS = {"info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}
_log = logging.getLogger(__name__)


class LogEntry(NamedTuple):
    time: float
    level: str
    message: str


class Sample(NamedTuple):
    time: float
    vcpus: int
    cpu_percent: float
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int


class Sandbox:
    """Callers read `record`, `logs`, `samples` and `decisions`. The rest is the engine's."""

    def __init__(self, record: SandboxRecord) -> None:
        self.record = record
        self.logs: collections.deque[LogEntry] = collections.deque(maxlen=_MAX_LOG_ENTRIES)
        self.samples: collections.deque[Sample] = collections.deque(maxlen=MAX_SAMPLES)
        self.decisions: collections.deque[Decision] = collections.deque(maxlen=MAX_DECISIONS)
        self.machine: Machine | None = None
        # Held through every change, which gives each sandbox one serial history.
        self.lock = asyncio.Lock()
        # False while a change is under way that requests should wait for.
        self.serving = False
        self.new = False  # True until its first record is written.
        self.gone = False
        self.write_weight = 0.0  # Kept from its last VM, so a pause does not hide a heavy writer.
        # The deadline on the monotonic clock, so that setting the host's clock does not move it.
        self.due: float | None = None
        self.timer: asyncio.TimerHandle | None = None

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def paused(self) -> bool:
        return self.record.state is State.PAUSED

    @property
    def phase(self) -> Phase:
        if self.gone:
            return Phase.ENDED
        return Phase.NEW if self.new else Phase(self.record.state)

    @property
    def changing(self) -> bool:
        return self.lock.locked()

    @property
    def stall(self) -> str | None:
        """The reason, if the sandbox is frozen until there is room on the disk."""
        return self.machine.stall if self.machine else None

    @property
    def damaged(self) -> bool:
        return self.machine.damaged if self.machine else self.record.damaged

    @property
    def remaining_s(self) -> float:
        return float("inf") if self.due is None else self.due - time.monotonic()

    def log(self, message: str, level: str = "info", moment: float | None = None) -> None:
        """Add a line to the sandbox's log and to the server's."""
        self.note(message, level, moment)
        text = message if message.isprintable() else ascii(message)[1:-1]
        fields = {"sandbox_id": self.id, "team": self.record.owner}
        _log.log(_LEVELS[level], "%s: %s", self.id, text, extra={"fields": fields})

    def note(self, message: str, level: str = "info", moment: float | None = None) -> None:
        """Add a line to the sandbox's log only."""
        self.logs.append(LogEntry(moment or time.time(), level, message[:_MAX_LOG_CHARS]))
