"""A build's log. Clients keep their place by counting entries, so no entry is ever removed."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from engine.guest.scripts import MAX_LINE_BYTES, Level, Transcript

MAX_OUTPUT_LINES = 20_000
MAX_OUTPUT_BYTES = 4 * 1024 * 1024


class BuildEntry(NamedTuple):
    time: float
    level: Level
    step: str
    message: str


class BuildLog(Transcript):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[BuildEntry] = []
        self.step = "base"
        self._lines = self._bytes = 0
        self._full = False

    def begin(self, step: str, message: str) -> None:
        self.step = step
        self.tail.clear()
        self.say(message)

    def say(self, message: str, level: Level = "info") -> None:
        self.entries.append(BuildEntry(time.time(), level, self.step, message[:MAX_LINE_BYTES]))

    def hear(self, lines: Sequence[bytes]) -> None:
        super().hear(lines)
        for line in () if self._full else lines:
            self._lines, self._bytes = self._lines + 1, self._bytes + len(line[:MAX_LINE_BYTES])
            if self._lines > MAX_OUTPUT_LINES or self._bytes > MAX_OUTPUT_BYTES:
                self._full = True
                self.say("The log is full. Only a failing step's last lines will follow", "warn")
                return
            self.say(line.decode(errors="replace").rstrip().rpartition("\r")[2])

    def fail(self, reason: str) -> None:
        if self._full and self.tail:
            self.say(self.ending())
        self.say(f"Build failed: {reason}", "error")
