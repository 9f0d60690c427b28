"""The two ways to watch a directory: a stream, and a watcher that is polled."""

import contextlib
import os
import select
import threading

from envd import wire
from envd.connection import Connection
from envd.entries import BATCH
from envd.errors import Refusal
from envd.inotify import DirectoryWatch

_MAX_QUEUED = 100_000


class _Watcher:
    """Queues a directory's changes until they are polled.

    A thread reads them as they happen, so that new subdirectories are watched between polls.
    """

    def __init__(self, options: wire.WatchOptions) -> None:
        self._watch = DirectoryWatch(options)
        self._stop = os.eventfd(0)
        self._lock = threading.Lock()
        self._queued: list[wire.Change] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def drain(self) -> list[wire.Change]:
        self._collect()
        with self._lock:
            changes, self._queued = self._queued, []
        if self._error and not changes:
            raise self._error
        return changes

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        with self._lock:
            self._error = Refusal("not_found", "the watcher was removed")
            self._watch.close()
        os.close(self._stop)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._watch.fd, select.POLLIN)
        poller.register(self._stop, select.POLLIN)
        while not self._error and self._stop not in dict(poller.poll()):
            self._collect()

    def _collect(self) -> None:
        with self._lock:
            if self._error:
                return
            try:
                self._queued += self._watch.read()
            except (OSError, Refusal) as error:
                self._error = error
            if len(self._queued) > _MAX_QUEUED:
                message = f"the watcher stopped: more than {_MAX_QUEUED} changes went unread"
                self._error = Refusal("resource_exhausted", message)


_watchers: dict[str, _Watcher] = {}


def stream(request: wire.Watch, connection: Connection) -> None:
    with contextlib.closing(DirectoryWatch(request.options)) as watch:
        connection.send(wire.Changes([]))
        while True:
            connection.wait_for(watch.fd, select.POLLIN)
            _send(watch.read(), connection)


def create(request: wire.CreateWatcher, _connection: Connection) -> wire.WatcherCreated:
    watcher_id = "w" + os.urandom(10).hex()
    _watchers[watcher_id] = _Watcher(request.options)
    return wire.WatcherCreated(watcher_id)


def poll(request: wire.PollWatcher, connection: Connection) -> wire.Done:
    _send(_require(_watchers.get(request.watcher_id), request.watcher_id).drain(), connection)
    return wire.Done()


def remove(request: wire.RemoveWatcher, _connection: Connection) -> wire.Done:
    _require(_watchers.pop(request.watcher_id, None), request.watcher_id).close()
    return wire.Done()


def _require(watcher: _Watcher | None, watcher_id: str) -> _Watcher:
    if watcher is None:
        raise Refusal("not_found", f"watcher with id {watcher_id} not found")
    return watcher


def _send(changes: list[wire.Change], connection: Connection) -> None:
    for start in range(0, len(changes), BATCH):
        connection.send(wire.Changes(changes[start : start + BATCH]))
