"""How much a VM has written to its disk, from counters that are cheap to read."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from engine.host.syscalls import read_setting

_HALF_LIFE_S = 30


class _Counters(NamedTuple):
    sent: int  # To files and to the network.
    dirtied: int  # In the page cache, which counts in units of up to megabytes.
    allocated: int  # XFS sets blocks aside near each write to a shared file.


class Writes:
    """Counts the bytes that one VM writes to its disk.

    A block that is written twice counts twice, so the counts are upper bounds.
    """

    def __init__(self, unknown: int = 0) -> None:
        """Start counting. `unknown` is the most that the VM can have written before now."""
        self.total = self._total_when_weighed = unknown
        self.kept = 0  # How much of the disk differed from its last checkpoint's, when measured.
        self._total_when_measured = 0
        self._fading = self._lasting = 0.0
        self._weighed_at = time.monotonic()
        self._counters: _Counters | None = None

    def count(self, pid: int, disk: Path) -> None:
        with contextlib.suppress(OSError):  # The VMM has just ended.
            fields = read_setting(f"/proc/{pid}/io").split()
            now = _Counters(int(fields[3]), int(fields[11]), os.lstat(disk).st_blocks * 512)
            if before := self._counters:
                written = min(now.sent - before.sent, now.dirtied - before.dirtied)
                self.total += max(written, now.allocated - before.allocated)
            self._counters = now

    def skip(self) -> None:
        """Leave out what was written since the last count."""
        self._counters = None

    @property
    def kept_at_most(self) -> int:
        return self.kept + self.total - self._total_when_measured

    @property
    def is_measured(self) -> bool:
        return self.total == self._total_when_measured

    def measured(self, kept: int, at_total: int) -> None:
        # Ignore a measurement that a later checkpoint has overtaken.
        if at_total >= self._total_when_measured:
            self.kept, self._total_when_measured = kept, at_total

    @property
    def weight(self) -> float:
        """The bytes written in the last minute or so, plus all written since space ran short."""
        return self._fading + self._lasting

    def weigh(self, *, short: bool) -> float:
        """Update `weight`, and return the bytes written per second since the last call."""
        now, added = time.monotonic(), self.total - self._total_when_weighed
        elapsed_s, self._weighed_at = now - self._weighed_at, now
        self._total_when_weighed = self.total
        self._fading *= 0.5 ** (elapsed_s / _HALF_LIFE_S)
        self._lasting += added
        if not short:
            self._fading, self._lasting = self.weight, 0
        return added / max(elapsed_s, 0.001)

    def reweigh(self, weight: float) -> None:
        """Set `weight` to a value that does not fade while space is short."""
        self._fading, self._lasting = 0, weight
