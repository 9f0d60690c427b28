"""Hashes stored files, at a cost in proportion to what changed. All calls here block.

A file is hashed in windows. Those that it still shares with its parent keep the parent's hashes.
Changed windows are also rewritten in one piece, since a clone costs time for each fragment.
"""

import collections
import hashlib
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.host.syscalls import punch_hole
from engine.store import files
from engine.store.extents import Extent, differences, read_extents

WINDOW = 256 * 1024
_ZEROS = bytes(WINDOW)
_ENTRY = struct.Struct(">I16s")


class Seal(msgspec.Struct, frozen=True):
    """Records a finished file's state, so that a later change can be detected.

    `hashes` holds the index and truncated SHA-256 of each window that is not all zeros.
    """

    size: int
    inode: int
    modified_ns: int
    hashes: bytes


class SealedFile(NamedTuple):
    path: Path
    seal: Seal


def seal_file(
    path: Path,
    parent: SealedFile | None = None,
    mode: int = 0o444,
    has_room: Callable[[], bool] = lambda: True,
) -> Seal:
    """Make a finished file read-only and durable. Nothing else may have it open.

    A file that took scattered writes should be cloned first, and the clone sealed. XFS sets blocks
    aside near each write to a shared file, and would put the rewritten windows into those
    fragments. Rewriting can take many times the space of what changed, so it is skipped unless
    `has_room()`.
    """
    with open(path, "r+b", buffering=0) as file:
        fd = file.fileno()
        extents = read_extents(fd)
        hashes, changed = _compare(fd, extents, parent)
        fragmented = _fragmented(extents or [])
        for window in sorted(changed):
            data = os.pread(fd, WINDOW, window * WINDOW)
            hashes.pop(window, None)
            digest = _digest(data)
            if digest:
                hashes[window] = digest
            if extents is not None and (not digest or (window in fragmented and has_room())):
                punch_hole(fd, window * WINDOW, WINDOW)
                if digest:
                    files.write_at(fd, data, window * WINDOW)
        os.fchmod(fd, mode)
        os.fsync(fd)
        status = os.fstat(fd)
    return Seal(status.st_size, status.st_ino, status.st_mtime_ns, _pack(hashes))


def check_file(path: Path, seal: Seal) -> Seal:
    """Check a file against its seal, and raise ValueError with what is wrong.

    Return the seal, with a new inode and time if the file was copied.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        raise ValueError("is missing") from None
    if status.st_size != seal.size:
        raise ValueError(f"has {status.st_size} bytes instead of {seal.size}")
    if (status.st_ino, status.st_mtime_ns) == (seal.inode, seal.modified_ns):
        return seal
    with open(path, "rb", buffering=0) as file:
        fd = file.fileno()
        windows = _windows(files.data_ranges(fd))
        hashes = {window: _digest(os.pread(fd, WINDOW, window * WINDOW)) for window in windows}
    if _pack(hashes) != seal.hashes:
        raise ValueError("was altered")
    return Seal(seal.size, status.st_ino, status.st_mtime_ns, seal.hashes)


def added_bytes(seal: Seal, parent: Seal | None) -> int:
    """How much of a file is not in its parent, and so takes space of its own."""
    return WINDOW * len(window_entries(seal) - (window_entries(parent) if parent else set()))


def each_window(seal: Seal) -> Iterable[tuple[int, bytes]]:
    """Yield each window's place and hash."""
    return _ENTRY.iter_unpack(seal.hashes)


def window_entries(seal: Seal) -> set[tuple[int, bytes]]:
    return set(each_window(seal))


def has_hash(window: bytes, digest: bytes) -> bool:
    return _digest(window) == digest


def _compare(
    fd: int, extents: list[Extent] | None, parent: SealedFile | None
) -> tuple[dict[int, bytes], set[int]]:
    """Return the hashes to start from, and the windows to read."""
    if parent and extents is not None:
        try:
            with open(parent.path, "rb", buffering=0) as file:
                stamp = os.fstat(file.fileno()).st_mtime_ns
                shared = read_extents(file.fileno()) if stamp == parent.seal.modified_ns else None
        except FileNotFoundError:
            shared = None
        if shared is not None:
            hashes = dict(each_window(parent.seal))
            return hashes, _windows(differences(extents, shared))
    return {}, _windows(files.data_ranges(fd))


def _windows(ranges: Iterable[tuple[int, int]]) -> set[int]:
    return {each for start, end in ranges for each in range(start // WINDOW, -(-end // WINDOW))}


def _fragmented(extents: list[Extent]) -> set[int]:
    pieces = collections.Counter(
        window for start, end, _ in extents for window in {start // WINDOW, (end - 1) // WINDOW}
    )
    return {window for window, count in pieces.items() if count > 1}


def _digest(data: bytes) -> bytes:
    return b"" if _ZEROS.startswith(data) else hashlib.sha256(data).digest()[:16]


def _pack(hashes: dict[int, bytes]) -> bytes:
    return b"".join(_ENTRY.pack(*entry) for entry in sorted(hashes.items()) if entry[1])
