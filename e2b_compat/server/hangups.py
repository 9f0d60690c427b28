"""SIGHUP, which asks for a reload, and is also how a process hears that its terminal has closed."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_CLOSING_S = 1  # Some terminals send the signal first, and close afterwards.


class Hangups:
    """Turns a closed terminal into SIGTERM, and passes every SIGHUP on to a listener."""

    def __init__(self) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._leaders = set() if under_nohup else _session_leaders()
        self._listener: Callable[[], object] | None = None
        self._missed = False
        signal.signal(signal.SIGHUP, self._receive)  # Children would inherit SIG_IGN.

    def tell(self, listener: Callable[[], object] | None) -> None:
        """`listener` runs in the signal handler, and at once if a signal came before it."""
        self._listener = listener
        if listener and self._missed:
            self._missed = False
            listener()

    def _receive(self, *_: object) -> None:
        if self._leaders:
            timer = threading.Timer(_CLOSING_S, self._stop_if_terminal_closed)
            timer.daemon = True
            timer.start()
        self._missed = True
        self.tell(self._listener)

    def _stop_if_terminal_closed(self) -> None:
        if not all(_status(pid).terminal for pid in self._leaders):
            self._leaders = set()  # A second SIGTERM would interrupt the clean-up of a build.
            os.kill(os.getpid(), signal.SIGTERM)


@functools.cache
def catch() -> Hangups:
    """From the first call on, SIGHUP no longer kills this process."""
    return Hangups()


class _Status(NamedTuple):
    parent: int = 0
    group: int = 0
    session: int = 0
    terminal: int = 0


def _session_leaders() -> set[int]:
    """Those of our terminal and of the ones around it: sudo adds one, which outlives the user's."""
    leaders, status = set(), _status(os.getpid())
    while status.terminal:
        leaders.add(status.session)
        status = _status(status.parent)
    return {pid for pid in leaders if _status(pid).terminal}


def _status(pid: int) -> _Status:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return _Status()
    return _Status(*map(int, fields[1:5]))
