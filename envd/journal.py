"""Restarts journald in a copied guest, so that it uses the new boot id.

With the old id, `systemctl status` finds no log lines. An immediate restart would slow every new
sandbox, so journald is frozen, and is replaced only when there is something for it to read.
"""

import contextlib
import glob
import os
import select
import shutil
import signal
import threading
from typing import NamedTuple

from envd import workers
from envd.libc import libc

_PROCESSES = "/sys/fs/cgroup/system.slice/systemd-journald.service/cgroup.procs"
_KEPT_JOURNALS = 3  # One for each machine id. journald prunes only the current one.


class _Journald(NamedTuple):
    process: int  # A pidfd.
    events: int  # A copy of its epoll descriptor.


_stopped = threading.Lock()
_found: _Journald | None = None


def prepare() -> None:
    """Find journald before a save, to spare each copy the search."""
    global _found
    if not _stopped.locked():
        _forget()
        with contextlib.suppress(OSError, ValueError):  # journald is not running.
            _found = _find()


def renew() -> None:
    if _found and _stopped.acquire(blocking=False):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(_found.process, signal.SIGSTOP)
        workers.run(_replace_when_needed)


def _find() -> _Journald | None:
    with open(_PROCESSES, "rb") as file:
        pid = int(file.readline())
    for name in os.listdir(f"/proc/{pid}/fd"):
        if os.readlink(f"/proc/{pid}/fd/{name}") == "anon_inode:[eventpoll]":
            process = os.pidfd_open(pid)
            return _Journald(process, libc.pidfd_getfd(process, int(name), 0))
    return None


def _replace_when_needed() -> None:
    assert _found
    try:
        poller = select.poll()
        for fd in _found:
            poller.register(fd, select.POLLIN)
        poller.poll()
        journals = sorted(glob.glob("/run/log/journal/*"), key=os.path.getmtime)
        for directory in journals[:-_KEPT_JOURNALS]:
            shutil.rmtree(directory, ignore_errors=True)
    finally:
        # On SIGTERM, journald would first log the waiting lines under the old id.
        with contextlib.suppress(OSError):
            signal.pidfd_send_signal(_found.process, signal.SIGKILL)
        _forget()
        _stopped.release()


def _forget() -> None:
    global _found
    found, _found = _found, None
    for fd in found or ():
        with contextlib.suppress(OSError):
            os.close(fd)
