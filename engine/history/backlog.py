"""What waits in memory until the history can take it."""

import contextlib
import logging
from collections.abc import Iterator

from engine.errors import EngineError
from engine.history.entries import KIND_OF, Entry, EntryKind
from engine.history.writing import MOST_IN_A_BATCH

_MOST_WAITING = 200_000  # Entries that are kept in memory while the history cannot be written.
Waiting = dict[tuple[str, EntryKind], list[Entry]]  # By sandbox and kind.
_log = logging.getLogger(__name__)


class Backlog:
    def __init__(self) -> None:
        self.waiting: Waiting = {}

    def add(self, sandbox_id: str, entry: Entry) -> None:
        entries = self.waiting.setdefault((sandbox_id, KIND_OF[type(entry)]), [])
        if len(entries) < MOST_IN_A_BATCH:
            entries.append(entry)

    def take(self) -> Waiting:
        taken, self.waiting = self.waiting, {}
        return taken

    def put_back(self, older: Waiting) -> None:
        for key, entries in self.waiting.items():
            older[key] = [*older.get(key, ()), *entries][:MOST_IN_A_BATCH]
        self.waiting = older
        self.shed()

    def shed(self) -> None:
        """Drop the longest lists, until the rest are within the limit."""
        excess = sum(map(len, self.waiting.values())) - _MOST_WAITING
        for key in sorted(self.waiting, key=lambda each: len(self.waiting[each]), reverse=True):
            if excess <= 0:
                break
            excess -= len(self.waiting.pop(key))


class Attempts:
    """Logs when some work on the history begins to fail, and when it succeeds again."""

    def __init__(self, done: str = "written") -> None:
        self._done, self.failing = done, False

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            if not self.failing:
                _log.error(
                    "The history cannot be %s, and will be tried again: %s", self._done, error
                )
            self.failing = True
        else:
            if self.failing:
                _log.info("The history is being %s again", self._done)
            self.failing = False
