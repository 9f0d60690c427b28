"""Finds where a file's blocks lie, to tell what a clone has changed without reading it."""

import errno
import fcntl
import struct
from collections.abc import Iterable
from typing import NamedTuple

_FIEMAP = 0xC020660B
_HEADER = struct.Struct("QQIII4x")
_EXTENT = struct.Struct("QQQ16xI12x")
_BATCH = 2048
_SYNC_FIRST = 0x1
_LAST, _UNWRITTEN = 0x1, 0x800
_NOT_PLAIN_BLOCKS = 0x2 | 0x4 | 0x8 | 0x100 | 0x200  # Unknown, delayed, encoded, unaligned, inline.


class Extent(NamedTuple):
    start: int
    end: int
    shift: int  # The address on the device, minus `start`.


def read_extents(fd: int, *, unwritten: bool = False) -> list[Extent] | None:
    """Return a file's written extents, or None if the filesystem gives no comparable addresses."""
    extents: list[Extent] = []
    buffer = bytearray(_HEADER.size + _BATCH * _EXTENT.size)
    position = 0
    while True:
        _HEADER.pack_into(buffer, 0, position, 2**62, _SYNC_FIRST, 0, _BATCH)
        try:
            fcntl.ioctl(fd, _FIEMAP, buffer)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY):
                return None
            raise
        found = buffer[_HEADER.size : _HEADER.size + _HEADER.unpack_from(buffer)[3] * _EXTENT.size]
        flags = _LAST
        for start, address, length, flags in _EXTENT.iter_unpack(found):
            position, shift = start + length, address - start
            if flags & _NOT_PLAIN_BLOCKS:
                return None
            if flags & _UNWRITTEN and not unwritten:
                continue
            if extents and extents[-1][1:] == (start, shift):
                extents[-1] = Extent(extents[-1].start, position, shift)
            else:
                extents.append(Extent(start, position, shift))
        if flags & _LAST:
            return extents


def differences(one: list[Extent], other: list[Extent]) -> list[tuple[int, int]]:
    """Return ranges, which may overlap, that cover all that two files do not share."""
    # An edge that both files have at the same shift cancels out; the rest pair up into ranges.
    edges: set[tuple[int, int]] = set()
    for start, end, shift in (*one, *other):
        edges ^= {(shift, start), (shift, end)}
    offsets = [offset for _, offset in sorted(edges)]
    return list(zip(offsets[::2], offsets[1::2], strict=True))


def unshared_bytes(own: list[Extent], other: list[Extent]) -> int:
    def total(ranges: Iterable[tuple[int, ...]]) -> int:
        return sum(each[1] - each[0] for each in ranges)

    # The differences add up to what each file has alone. The shared part cancels out of the totals.
    return (total(differences(own, other)) + total(own) - total(other)) // 2
