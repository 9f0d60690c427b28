"""The data directory as a whole: who may use it, and in which format."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from engine.errors import HostError
from engine.store import files
from engine.store.manifest import FORMAT_VERSION


class DirectoryInUse(HostError):
    pass


@contextlib.contextmanager
def claim_directory(data_dir: Path) -> Iterator[None]:
    """Hold the data directory for this process alone."""
    data_dir.mkdir(parents=True, exist_ok=True)
    with open(data_dir / "lock", "a", opener=files.private) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = (data_dir / "lock").read_text().strip()
            raise DirectoryInUse(f"another server (pid {holder}) is using {data_dir}") from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        _check_format(data_dir / "format")
        yield


def _check_format(marker: Path) -> None:
    if not marker.exists():
        files.write_durably(marker, f"{FORMAT_VERSION}\n".encode(), 0o644)
    found = marker.read_text(errors="replace").strip()
    if found != str(FORMAT_VERSION):
        raise HostError(
            f"{marker.parent} has format {found!r} and this server reads {FORMAT_VERSION}; "
            "upgrade the server"
        )
