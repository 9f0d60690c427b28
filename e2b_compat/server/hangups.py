"""Handles SIGHUP, which either asks for a reload or means that the terminal has closed."""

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
        # Handle it even under nohup, or children would inherit SIG_IGN.
        signal.signal(signal.SIGHUP, self._receive)

    def tell(self, listener: Callable[[], object] | None) -> None:
        """Set the function that the signal handler calls on SIGHUP.

        If a signal came while there was no listener, `listener` is called at once.
        """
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
    """Install the SIGHUP handler once, so that the signal no longer kills this process."""
    return Hangups()


class _Status(NamedTuple):
    parent: int = 0
    group: int = 0
    session: int = 0
    terminal: int = 0


def _session_leaders() -> set[int]:
    """Return the session leaders of our terminal, and of the terminals that enclose it.

    sudo adds a terminal of its own, which outlives the user's.
    """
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
