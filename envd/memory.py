"""Kills the largest process when the workload is starved of memory, and counts such kills.

The kernel kills only when it can reclaim nothing. Until then it evicts the programs' own code and
reads it back, which can go on for minutes.
"""

import contextlib
import functools
import os
import select
import signal
import time
from typing import NamedTuple

from envd.spawn import WORKLOAD_CGROUP

_WINDOW_S = 2
_STALLED_SHARE = 0.1
_STARVED_WINDOWS = 6
_SMALL_CACHE_BYTES, _SMALL_CACHE_SHARE = 64 * 2**20, 1 / 16

_own_kills = _reported_kills = 0


class Reading(NamedTuple):
    time_s: float
    stalled_s: float
    major_faults: int
    cache_bytes: int
    used_bytes: int


def is_starved(before: Reading, after: Reading) -> bool:
    """Return whether the workload stalled on evicted code, with hardly any cache left to free."""
    return (
        after.stalled_s - before.stalled_s > (after.time_s - before.time_s) * _STALLED_SHARE
        and after.major_faults > before.major_faults
        and after.cache_bytes < max(_SMALL_CACHE_BYTES, after.used_bytes * _SMALL_CACHE_SHARE)
    )


def watch() -> None:
    """Kill the largest process whenever the workload stays starved of memory.

    This runs in a thread of its own, which sleeps until the kernel reports a stall.
    """
    with contextlib.suppress(OSError):  # A kernel without PSI, or root has removed the cgroup.
        pressure = os.open(f"{WORKLOAD_CGROUP}/memory.pressure", os.O_RDWR)
        window_us = _WINDOW_S * 10**6
        os.write(pressure, b"some %d %d\0" % (window_us * _STALLED_SHARE, window_us))
        poller = select.poll()
        poller.register(pressure, select.POLLPRI)
        while not poller.poll()[0][1] & select.POLLERR:
            if _stays_starved():
                _kill_largest()


def kills() -> int:
    """How many processes have been killed for memory, by the kernel or by `watch`."""
    with contextlib.suppress(OSError):
        return _own_kills + _fields(os.pread(_events(), 512, 0))[b"oom_kill"]
    return _own_kills


def unreported_kills() -> int:
    global _reported_kills
    earlier, _reported_kills = _reported_kills, kills()
    return max(0, _reported_kills - earlier)


def _stays_starved() -> bool:
    before, killed = _read(), kills()
    for _ in range(_STARVED_WINDOWS):
        time.sleep(_WINDOW_S)
        after = _read()
        if not is_starved(before, after) or kills() != killed:
            return False
        before = after
    return True


def _read() -> Reading:
    stat = _fields(_content(f"{WORKLOAD_CGROUP}/memory.stat"))
    some = _content(f"{WORKLOAD_CGROUP}/memory.pressure").splitlines()[0]
    return Reading(
        time.monotonic(),
        int(some.rpartition(b"=")[2]) / 1e6,
        stat[b"pgmajfault"],
        stat[b"active_file"] + stat[b"inactive_file"],
        int(_content(f"{WORKLOAD_CGROUP}/memory.current")),
    )


def _kill_largest() -> None:
    global _own_kills
    scores = {}
    for directory, _, _ in os.walk(WORKLOAD_CGROUP):
        with contextlib.suppress(OSError):
            for pid in map(int, _content(f"{directory}/cgroup.procs").split()):
                with contextlib.suppress(OSError):
                    scores[pid] = int(_content(f"/proc/{pid}/oom_score"))
    if any(scores.values()):  # A process that is exempt from OOM kills scores zero.
        _own_kills += 1
        with contextlib.suppress(ProcessLookupError):
            os.kill(max(scores, key=scores.__getitem__), signal.SIGKILL)


@functools.cache
def _events() -> int:
    return os.open(f"{WORKLOAD_CGROUP}/memory.events", os.O_RDONLY)


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _fields(text: bytes) -> dict[bytes, int]:
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
