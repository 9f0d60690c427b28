"""A VM's serial console or its VMM's log, through a FIFO that a later server can reopen."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

_TAIL_BYTES = 4096
_READ_BYTES = 64 * 1024
_READ_INTERVAL_S = 0.1


class Console:
    """Reads a FIFO at a limited rate, and keeps only the end of what it has read."""

    def __init__(self, path: Path, on_data: Callable[[bytes], None] = lambda _: None) -> None:
        self._on_data = on_data
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._tail = b""
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(0, self._listen)

    def tail(self) -> str:
        self.read()
        text = self._tail.decode(errors="backslashreplace").replace("\r", "")
        return re.sub(
            r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda bad: repr(bad[0])[1:-1], text
        ).strip()

    def close(self) -> None:
        self._timer.cancel()
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._fd = -1

    def _listen(self) -> None:
        self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        self.read()
        self._loop.remove_reader(self._fd)
        self._timer = self._loop.call_later(_READ_INTERVAL_S, self._listen)

    def read(self) -> None:
        with contextlib.suppress(OSError):
            data = os.read(self._fd, _READ_BYTES)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            self._on_data(data)
