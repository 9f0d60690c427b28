"""A pool of reusable threads, since starting a thread is slow."""

import queue
import threading
from collections.abc import Callable

_MAX_IDLE = 6
_Job = Callable[[], None]
_idle: list[queue.SimpleQueue[_Job]] = []


def prepare() -> None:
    """Start the idle threads now, so that a template's memory has them ready for its sandboxes."""
    for _ in range(_MAX_IDLE):
        threading.Thread(target=_work, args=([lambda: None],), daemon=True).start()


def run(job: _Job) -> None:
    try:
        _idle.pop().put(job)
    except IndexError:
        threading.Thread(target=_work, args=([job],), daemon=True).start()


def _work(first: list[_Job]) -> None:
    inbox = queue.SimpleQueue[_Job]()
    first.pop()()  # The job comes in a list, so that the thread keeps no reference to it.
    while len(_idle) < _MAX_IDLE:
        _idle.append(inbox)
        inbox.get()()
