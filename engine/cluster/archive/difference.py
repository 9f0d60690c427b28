"""The form in which a file is stored: the pages in which it differs from a base, or from nothing.

The two seals say which windows differ, so there is no index to store or to trust. Those windows are
taken in order, 32 to a segment. A segment is one zstd frame, which holds for each window a 64-bit
mask and then the 4 KiB pages that the mask names. A window is checked against its signed hash
before it is packed, and again before it is written.

All calls here block, and raise ValueError with what is wrong.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import zstandard

from engine.host.syscalls import punch_hole
from engine.store import files
from engine.store.seals import WINDOW, Seal, SealedFile, each_window, has_hash

_PAGE = 4096
_WINDOWS = 32
_MASK_BYTES = WINDOW // _PAGE // 8
_EVERY_PAGE = b"\xff" * _MASK_BYTES
_UNPACKED_BYTES = _WINDOWS * (_MASK_BYTES + WINDOW)
MOST_SEGMENT_BYTES = _UNPACKED_BYTES + 2**20


class Difference:
    def __init__(self, seal: Seal, base: SealedFile | None) -> None:
        self._seal, self._base = seal, base
        self._new = dict(each_window(seal))
        self._old = dict(each_window(base.seal)) if base else {}
        self._changed = sorted(each for each, _ in self._new.items() - self._old.items())
        self.segments = -(-len(self._changed) // _WINDOWS)
        self.mib = -(-len(self._changed) * WINDOW // 2**20)

    def pack(self, source: Path, segment: int) -> bytes:
        pieces = []
        with open(source, "rb", buffering=0) as file, self._reading_base() as read_base:
            for window in self._windows(segment):
                new, old = os.pread(file.fileno(), WINDOW, window * WINDOW), read_base(window)
                if not has_hash(new, self._new[window]):
                    raise ValueError("was altered")
                if not old or not has_hash(old, self._old[window]):
                    pieces += [_EVERY_PAGE, new]
                    continue
                starts = [
                    at
                    for at in range(0, len(new), _PAGE)
                    if new[at : at + _PAGE] != old[at : at + _PAGE]
                ]
                pieces.append(sum(1 << at // _PAGE for at in starts).to_bytes(_MASK_BYTES))
                pieces += [new[at : at + _PAGE] for at in starts]
        return compress(b"".join(pieces))

    def prepare(self, target: Path) -> None:
        """Make a file that lacks only the segments, and shares the rest with the base."""
        if not self._base:
            files.make_empty(target, self._seal.size)
            return
        files.clone(self._base.path, target)
        with open(target, "r+b", buffering=0) as file:
            file.truncate(self._seal.size)
            # A window that is written into a hole lies in one piece, which keeps clones quick.
            for window, _ in sorted(self._old.items() - self._new.items()):
                punch_hole(file.fileno(), window * WINDOW, WINDOW)

    def unpack(self, target: Path, segment: int, packed: bytes) -> None:
        stream = io.BytesIO(decompress(packed, _UNPACKED_BYTES))
        with open(target, "r+b", buffering=0) as file, self._reading_base() as read_base:
            for window in self._windows(segment):
                size = min(WINDOW, self._seal.size - window * WINDOW)
                mask = stream.read(_MASK_BYTES)
                if mask == _EVERY_PAGE:
                    new = stream.read(size)
                else:
                    old, bits = read_base(window)[:size], int.from_bytes(mask)
                    new = b"".join(
                        stream.read(min(_PAGE, size - at))
                        if bits >> at // _PAGE & 1
                        else old[at : at + _PAGE]
                        for at in range(0, size, _PAGE)
                    )
                if not has_hash(new, self._new[window]):
                    raise ValueError("was altered or cut short")
                files.write_at(file.fileno(), new, window * WINDOW)

    def finish(self, target: Path, mode: int) -> Seal:
        """Make the file read-only and durable, once it has every segment."""
        target.chmod(mode)
        files.sync(target)
        status = target.stat()
        return Seal(self._seal.size, status.st_ino, status.st_mtime_ns, self._seal.hashes)

    def _windows(self, segment: int) -> list[int]:
        return self._changed[segment * _WINDOWS : (segment + 1) * _WINDOWS]

    @contextlib.contextmanager
    def _reading_base(self) -> Iterator[Callable[[int], bytes]]:
        """Yield a function that reads a window of the base, or nothing if that is all zeros."""
        if not self._base:
            yield lambda _: b""
            return
        with open(self._base.path, "rb", buffering=0) as file:
            fd = file.fileno()
            yield lambda each: os.pread(fd, WINDOW, each * WINDOW) if each in self._old else b""


def compress(content: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(content)


def decompress(packed: bytes, most_bytes: int) -> bytes:
    # The simpler `decompress` method would believe the size that the frame claims.
    try:
        with zstandard.ZstdDecompressor().stream_reader(packed) as reader:
            content = reader.read(most_bytes + 1)
    except zstandard.ZstdError:
        raise ValueError("is damaged") from None
    if len(content) > most_bytes:
        raise ValueError("is too large")
    return content
