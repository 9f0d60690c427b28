"""How much a VM has written to its disk, from counters that are cheap to read."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from engine.host.syscalls import read_setting


class _Counters(NamedTuple):
    sent: int  # To files and to the network.
    dirtied: int  # In the page cache, which counts in units of up to megabytes.
    allocated: int  # XFS sets blocks aside near each write to a shared file.


class Writes:
    """In bytes. A block that is written twice counts twice, so these are upper bounds."""

    def __init__(self) -> None:
        self.total = 0
        self.recent = 0.0  # The guard lets it fade while there is room.
        self.weighed = 0  # The total when the guard last looked.
        self.kept = 0  # How much of the disk differed from its last checkpoint's, when measured.
        self._total_when_measured = 0
        self._counters: _Counters | None = None

    @property
    def kept_at_most(self) -> int:
        return self.kept + self.total - self._total_when_measured

    @property
    def is_measured(self) -> bool:
        return self.total == self._total_when_measured

    def measured(self, kept: int, at_total: int) -> None:
        if at_total >= self._total_when_measured:  # Or a checkpoint has overtaken it.
            self.kept, self._total_when_measured = kept, at_total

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
