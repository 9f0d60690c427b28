"""Saves what a process has written to its private mapping of a file.

The first write to such a page makes it anonymous memory, which /proc/PID/pagemap shows.
"""

import mmap
import os
import re
from pathlib import Path

from engine.errors import HostError
from engine.store import files
from engine.store.seals import WINDOW

_PAGE = mmap.PAGESIZE
# Maps a pagemap entry's top byte to 1 if the page is present or swapped, and is not the file's.
_WRITTEN = bytes(bool(byte & 0xC0) and not byte & 0x20 for byte in range(256))
_RUNS = re.compile(b"\x01+")


def copy_changed_pages(pid: int, inode: int, size: int, base: Path | None, image: Path) -> None:
    """Make `image` equal to the mapping, writing only where it differs from `base`.

    This call blocks.
    """
    address = _mapping_address(pid, inode)
    if base:
        files.clone(base, image)
        with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
            pagemap.seek(address // _PAGE * 8)
            written = pagemap.read(size // _PAGE * 8)[7::8].translate(_WRITTEN)
    else:
        files.make_empty(image, size)
        written = b"\x01" * (size // _PAGE)
    if len(written) != size // _PAGE:
        raise HostError("the VMM ended while its memory was being saved")
    with (
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
        open(base or image, "rb", buffering=0) as old,
        open(image, "r+b", buffering=0) as new,
    ):
        os.posix_fadvise(old.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for offset in range(0, size, WINDOW):
            runs = list(_RUNS.finditer(written[offset // _PAGE : (offset + WINDOW) // _PAGE]))
            if not runs:
                continue
            before = os.pread(old.fileno(), WINDOW, offset)
            after = bytearray(before)
            for run in runs:
                start, end = run.start() * _PAGE, run.end() * _PAGE
                target = memoryview(after)[start:end]
                if os.preadv(memory.fileno(), [target], address + offset + start) != end - start:
                    raise HostError("the VMM ended while its memory was being saved")
            if after != before:
                files.write_at(new.fileno(), after, offset)


def _mapping_address(pid: int, inode: int) -> int:
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, permissions, offset, _, number, *path = line.split()
        ours = int(number) == inode and path and path[-1].endswith(b"/memory")
        if ours and permissions == b"rw-p" and int(offset, 16) == 0:
            return int(span.partition(b"-")[0], 16)
    raise HostError("the VMM has not mapped the guest's memory")
