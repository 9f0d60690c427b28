"""A sandbox as the running server knows it."""

import asyncio
import collections
import logging
import time
from collections.abc import Callable

from engine.egress.messages import Decision
from engine.history.entries import Entry, ProcessEnd, ProcessStart
from engine.history.entries import LogEntry as LogEntry
from engine.history.entries import Sample as Sample
from engine.records import SandboxRecord, State
from engine.sandboxes.lifecycle import Phase
from engine.vm.machine import Machine

_MAX_LOG_ENTRIES = 500
_MAX_LOG_CHARS = 500
MAX_SAMPLES = 720
MAX_DECISIONS = 2000
_MAX_UNFINISHED = 1024
_LEVELS = {"info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}
_log = logging.getLogger(__name__)


Keep = Callable[[str, Entry], None]  # Adds an entry to the history of the sandbox with this id.


def keep_nothing(_sandbox_id: str, _entry: Entry) -> None:
    pass


class Sandbox:
    """Callers read `record`, and the newest `logs`, `samples` and `decisions`.

    The rest is the engine's.
    """

    def __init__(self, record: SandboxRecord) -> None:
        self.record = record
        self.logs: collections.deque[LogEntry] = collections.deque(maxlen=_MAX_LOG_ENTRIES)
        self.samples: collections.deque[Sample] = collections.deque(maxlen=MAX_SAMPLES)
        self.decisions: collections.deque[Decision] = collections.deque(maxlen=MAX_DECISIONS)
        self.keep: Keep = keep_nothing
        self.unfinished: set[int] = set()  # The pids of processes whose end is not known yet.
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
        self.remember(LogEntry(moment or time.time(), level, message[:_MAX_LOG_CHARS]))

    def remember(self, entry: Entry) -> None:
        if isinstance(entry, LogEntry):
            self.logs.append(entry)
        elif isinstance(entry, Sample):
            self.samples.append(entry)
        elif isinstance(entry, ProcessEnd):
            self.unfinished.discard(entry.pid)
        elif not isinstance(entry, ProcessStart):
            self.decisions.append(entry)
        elif len(self.unfinished) < _MAX_UNFINISHED:
            self.unfinished.add(entry.pid)
        if not self.new:
            self.keep(self.id, entry)

    def mark_recorded(self) -> None:
        """Take note that it has a record, and keep what happened while it was starting."""
        if self.new:
            self.new = False
            early: list[Entry] = [*self.logs, *self.decisions]
            for entry in early:
                self.keep(self.id, entry)
