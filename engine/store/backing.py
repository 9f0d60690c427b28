"""Makes sure that the host has blocks for every block that the store's image can hand out.

The image is sparse, and XFS silently loses data when its device runs out of space. So one file
inside the image, the plug, occupies all the free blocks that the host has not set aside. The plug
is never written and costs the host nothing. All calls here block.
"""

import contextlib
import errno
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from engine.host import syscalls
from engine.store import files
from engine.store.extents import read_extents

PLUG = "unbacked"
_MIB = 2**20
_LEFT_TO_THE_HOST = 256 * _MIB  # For the databases and the host's own logs.
_LEAST_READY = 128 * _MIB
_log = logging.getLogger(__name__)


class Backing:
    """Resizes the plug to control how much of the store's free space is ready.

    Free space is *ready* once the host has set blocks aside for it.
    """

    def __init__(self, image: Path, root: Path) -> None:
        self._image, self._root, self._plug = image, root, root / PLUG
        self._lock = threading.Lock()

    def open(self, ready_bytes: int) -> None:
        """Create the plug if needed, and have the host set blocks aside for the rest of the image.

        This also repairs what a crash or a restored backup left.
        """
        with self._files() as (image, plug):
            if not os.fstat(plug).st_size:
                ready_bytes = max(_LEAST_READY, min(ready_bytes, self._host_bytes()))
                self._shrink_to(image, plug, ready_bytes)
            try:
                position = 0
                for start, end in (*_places(plug, 0), (os.fstat(image).st_size,) * 2):
                    if start > position:
                        syscalls.allocate(image, position, start - position)
                    position = end
            except OSError as error:
                _log.warning("The host has no room to back the store's free space: %s", error)

    def close(self) -> None:
        """Leave a plain sparse image, with no space set aside. Nothing may be writing."""
        with self._lock, contextlib.suppress(OSError):
            self._plug.unlink()
            syscalls.trim(self._root)

    def ready_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def free_bytes(self) -> int:
        """Return the space that is ready, plus the space that could be made ready."""
        # Read in this order, so that space that is just being made ready may count twice, but is
        # never missed.
        return min(self._plug.stat().st_size, self._host_bytes()) + self.ready_bytes()

    def adjust(self, ready_bytes: int) -> None:
        """Resize the plug so that `ready_bytes` are ready, or as many as the host has room for."""
        with self._files() as (image, plug):
            lacking = ready_bytes - self.ready_bytes()
            if lacking > 0:
                self._grow(image, plug, min(lacking, self._host_bytes()))
            else:
                self._shrink_to(image, plug, ready_bytes)

    def _grow(self, image: int, plug: int, size: int) -> None:
        kept = max(0, os.fstat(plug).st_size - size // _MIB * _MIB)
        with _unless_full():
            for start, end in _places(plug, kept):
                syscalls.allocate(image, start, end - start)
            os.ftruncate(plug, kept)

    def _shrink_to(self, image: int, plug: int, ready_bytes: int) -> None:
        old = os.fstat(plug).st_size
        try:
            with _unless_full():
                # On some kernels each of XFS's last blocks lowers its free space by two blocks, and
                # asking for the whole excess at once would fail. Half of it always fits.
                while (half_mib := (self.ready_bytes() - ready_bytes) // 2 // _MIB) > 0:
                    syscalls.allocate(plug, os.fstat(plug).st_size, half_mib * _MIB)
        finally:
            os.ftruncate(plug, os.fstat(plug).st_size)  # A failure leaves blocks past its end.
        for start, end in _places(plug, old):
            syscalls.punch_hole(image, start, end - start)

    def _host_bytes(self) -> int:
        return max(0, shutil.disk_usage(self._image).free - _LEFT_TO_THE_HOST)

    @contextlib.contextmanager
    def _files(self) -> Iterator[tuple[int, int]]:
        with (
            self._lock,
            open(self._image, "r+b") as image,
            open(self._plug, "ab", opener=files.private) as plug,
        ):
            yield image.fileno(), plug.fileno()


def _places(plug: int, offset: int) -> list[tuple[int, int]]:
    """Return the sorted ranges of the image that hold the plug's bytes from `offset` on."""
    extents = read_extents(plug, unwritten=True) or []
    return sorted(
        (max(start, offset) + shift, end + shift) for start, end, shift in extents if end > offset
    )


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
