"""A process's recent output, shared by its listeners.

The fastest listener sets the pace, so a lone reader loses nothing and a stalled one holds up
nobody else. With no listener the process runs freely and its newest output is kept.
"""

import collections
import threading
from collections.abc import Callable

from envd import wire
from envd.errors import Refusal

KEPT_BYTES = 1024 * 1024
MAX_LAG_BYTES = 4 * KEPT_BYTES
_CHUNK_BYTES = 64 * 1024

Event = wire.Output | wire.Exited


class Listener:
    def __init__(self, offset: int, wake: Callable[[], None]) -> None:
        self.offset = offset
        self.wake = wake


class OutputLog:
    def __init__(self, wake_producer: Callable[[], None]) -> None:
        self._wake_producer = wake_producer
        self._lock = threading.Lock()
        self._chunks: collections.deque[tuple[wire.Stream, bytearray]] = collections.deque()
        self._listeners: list[Listener] = []
        self._start = self._end = self._acknowledged = 0
        self._exit: wire.Exited | None = None

    @property
    def size(self) -> int:
        return self._end - self._start

    @property
    def exit(self) -> wire.Exited | None:
        return self._exit

    @property
    def exit_delivered(self) -> bool:
        return self._acknowledged > self._end

    def has_room(self) -> bool:
        unacknowledged = self._end - max(self._acknowledged, self._start)
        return not self._listeners or unacknowledged < KEPT_BYTES

    def append(self, stream: wire.Stream, data: bytes) -> None:
        with self._lock:
            last = self._chunks[-1] if self._chunks else None
            if last and last[0] == stream and len(last[1]) + len(data) <= _CHUNK_BYTES:
                last[1].extend(data)
            else:
                self._chunks.append((stream, bytearray(data)))
            self._end += len(data)
            self._trim()
            self._wake_listeners()

    def finish(
        self, code: int | None, signal: int | None, timed_out: bool, out_of_memory: bool = False
    ) -> None:
        with self._lock:
            # The exit takes up one offset, so that it can be acknowledged like output.
            self._exit = wire.Exited(self._end + 1, code, signal, timed_out, out_of_memory)
            self._wake_listeners()

    def attach(self, wake: Callable[[], None]) -> Listener:
        with self._lock:
            listener = Listener(min(max(self._acknowledged, self._start), self._end), wake)
            self._listeners.append(listener)
            return listener

    def detach(self, listener: Listener) -> None:
        with self._lock:
            stalled = not self.has_room()
            self._listeners.remove(listener)
        if stalled:
            self._wake_producer()

    def acknowledge(self, offset: int) -> None:
        with self._lock:
            stalled = not self.has_room()
            self._acknowledged = max(self._acknowledged, offset)
            self._trim()
        if stalled:
            self._wake_producer()

    def take(self, listener: Listener) -> Event | None:
        """Return the listener's next event, if there is one yet."""
        with self._lock:
            if listener.offset < self._start:
                raise Refusal(
                    "aborted",
                    f"this listener fell more than {MAX_LAG_BYTES} bytes behind another; "
                    "connect to the process again",
                )
            if listener.offset == self._end and self._exit:
                listener.offset += 1
                return self._exit
            end = self._start
            for stream, data in self._chunks:
                end += len(data)
                if end > listener.offset:
                    unsent = bytes(data[listener.offset - end :])
                    listener.offset = end
                    return wire.Output(stream, unsent, end)
            return None

    def _wake_listeners(self) -> None:
        for listener in self._listeners:
            listener.wake()

    def _trim(self) -> None:
        needed_from = min([self._acknowledged, *(listener.offset for listener in self._listeners)])
        limit = MAX_LAG_BYTES if self._listeners else KEPT_BYTES
        while self._chunks:
            first_end = self._start + len(self._chunks[0][1])
            if first_end > needed_from and self._end - first_end < limit:
                break
            self._chunks.popleft()
            self._start = first_end
