"""Locks the data directory for one server, and checks its format."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from engine.errors import HostError
from engine.store import files

FORMAT = 3
_READABLE_FORMATS = ("1", "2", "3")
NODE_FORMAT = "node 1"  # A cluster's node keeps no records of its own, so `serve` must refuse it.


class DirectoryInUse(HostError):
    pass


@contextlib.contextmanager
def claim_directory(data_dir: Path, *, even_of_node: bool = False) -> Iterator[None]:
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
        if not is_of_node(data_dir):
            _check_format(data_dir / "format")
        elif not even_of_node:
            raise HostError(f"{data_dir} belongs to a cluster's node; run `e2b-compat node` on it")
        yield


def raise_format(data_dir: Path) -> None:
    """Mark the directory as having today's format. Call this before migrating anything in it.

    From then on an earlier release refuses the directory, however far the migration gets.
    """
    marker = data_dir / "format"
    if not marker.exists() or marker.read_text().strip() not in (str(FORMAT), NODE_FORMAT):
        files.write_durably(marker, f"{FORMAT}\n".encode(), 0o644)


def is_of_node(data_dir: Path) -> bool:
    marker = data_dir / "format"
    return marker.exists() and marker.read_text(errors="replace").strip() == NODE_FORMAT


def give_to_node(data_dir: Path) -> None:
    files.write_durably(data_dir / "format", f"{NODE_FORMAT}\n".encode(), 0o644)


def _check_format(marker: Path) -> None:
    if not marker.exists():
        raise_format(marker.parent)
    found = marker.read_text(errors="replace").strip()
    if found not in _READABLE_FORMATS:
        raise HostError(
            f"{marker.parent} has format {found!r} and this server reads up to {FORMAT}; "
            "upgrade the server"
        )
