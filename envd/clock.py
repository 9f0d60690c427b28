"""Sets the clock, without setting off the systemd timers whose time it jumps over."""

import contextlib
import os
import re
import subprocess
import time

_LONGEST_CORRECTION_S = 60  # A timer that a snapshot's brief freeze delays should still run.
_SYSTEMCTL_TIMEOUT_S = 4
_STAMPS = "/var/lib/systemd/timers"
# Matches the fdinfo of a timerfd set to an absolute wall-clock time, and captures the seconds left.
_ARMED = re.compile(rb"clockid: [08]\n.*\nsettime flags: 01\nit_value: \((?!0, 0\))(\d+),")

_next_timer: float | None = None


def prepare() -> None:
    """Note when the next calendar timer is due.

    Most guests have none, which spares `set_time` from calling systemctl.
    """
    global _next_timer
    waits: list[int] = []
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/1/fd"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"/proc/1/fd/{name}") == "anon_inode:[timerfd]":
                    with open(f"/proc/1/fdinfo/{name}", "rb") as file:
                        waits += map(int, _ARMED.findall(file.read()))
    _next_timer = time.time() + min(waits) if waits else None


def set_time(time_ns: int) -> None:
    jump_ns = time_ns - time.time_ns()
    passes_a_timer = _next_timer is not None and _next_timer <= time_ns / 1e9
    if not (passes_a_timer and jump_ns > _LONGEST_CORRECTION_S * 1e9):
        time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)
        return
    timers = _calendar_timers()
    if timers:
        _systemctl("stop", "--", *timers)
    time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + jump_ns)
    for name in timers:
        with contextlib.suppress(OSError):  # A persistent timer would catch up from its stamp.
            os.utime(f"{_STAMPS}/stamp-{name}")
    if timers:
        _systemctl("start", "--no-block", "--", *timers)


def _calendar_timers() -> list[str]:
    """List the waiting calendar timers, except `systemd-run`'s, which a stop would delete."""
    shown = _systemctl("show", "--property=Id,SubState,Transient,NextElapseUSecRealtime", "*.timer")
    units = (dict(re.findall("(.+?)=(.+)", each)) for each in shown.split("\n\n"))
    return [
        unit["Id"]
        for unit in units
        if (unit.get("SubState"), unit.get("Transient")) == ("waiting", "no")
        and "NextElapseUSecRealtime" in unit
    ]


def _systemctl(*arguments: str) -> str:
    """Run systemctl and return its output.

    Failures are ignored: the clock must be set whatever the user has done to systemd.
    """
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            ["systemctl", *arguments],
            env={"PATH": "/usr/bin:/bin"},
            capture_output=True,
            errors="replace",
            timeout=_SYSTEMCTL_TIMEOUT_S,
        ).stdout
    return ""
