"""System calls that Python 3.11 does not wrap."""

import contextlib
import ctypes
import fcntl
import os
import signal
import struct
from collections.abc import Iterator
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET, _CLONE_NEWPID = 0x40000000, 0x20000000
_CLONE_NEWNS_UTS_IPC = 0x00020000 | 0x04000000 | 0x08000000
_PUNCH_HOLE_KEEP_SIZE = 0x03
_MNT_DETACH = 2
_FITRIM = 0xC0185879
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_PR_CAPBSET_READ, _PR_CAPBSET_DROP = 23, 24
_CAPABILITY_VERSION_3 = 0x20080522


def _check(result: int) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def unshare_network() -> None:
    _check(_libc.unshare(_CLONE_NEWNET))


def unshare_all_but_network() -> None:
    _check(_libc.unshare(_CLONE_NEWNS_UTS_IPC))


def mount(source: str, target: str, kind: str | None, flags: int, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _check(_libc.mount(*paths, kind and kind.encode(), ctypes.c_ulong(flags), options.encode()))


def replace_root(directory: str) -> None:
    """Make `directory` the root. Unlike chroot, this lets go of every other mount."""
    os.chdir(directory)
    _check(_libc.pivot_root(b".", b"."))
    _check(_libc.umount2(b".", _MNT_DETACH))
    os.chdir("/")


@contextlib.contextmanager
def as_file_owner(uid: int) -> Iterator[None]:
    """Make the files and sockets that this thread opens in the block belong to `uid`."""
    before = _libc.setfsuid(uid)
    try:
        yield
    finally:
        _libc.setfsuid(before)


def _prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def forbid_new_privileges_and_dumps() -> None:
    _check(_prctl(_PR_SET_NO_NEW_PRIVS, 1))
    _check(_prctl(_PR_SET_DUMPABLE, 0))


def drop_capability_bounds() -> None:
    """Empty the set of capabilities that this process could ever gain."""
    capability = 0
    while _prctl(_PR_CAPBSET_READ, capability) >= 0:
        _check(_prctl(_PR_CAPBSET_DROP, capability))
        capability += 1


def drop_capabilities() -> None:
    """Empty the other sets too, including the inheritable one, which a change of uid keeps."""
    _check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)))


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends. A change of uid undoes this."""
    _check(_prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))


def unshare_processes() -> None:
    _check(_libc.unshare(_CLONE_NEWPID))


def set_process_namespace(fd: int) -> None:
    _check(_libc.setns(fd, _CLONE_NEWPID))


def set_network_namespace(fd: int) -> None:
    _check(_libc.setns(fd, _CLONE_NEWNET))


def punch_hole(fd: int, offset: int, length: int) -> None:
    _check(_libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_long(offset), ctypes.c_long(length)))


def allocate(fd: int, offset: int, length: int) -> None:
    """Reserve a file's blocks. Unlike `os.posix_fallocate`, this never falls back on writing."""
    _check(_libc.fallocate(fd, 0, ctypes.c_long(offset), ctypes.c_long(length)))


def trim(mount: Path) -> None:
    """Tell a filesystem's device which blocks are free."""
    fd = os.open(mount, os.O_RDONLY)
    try:
        fcntl.ioctl(fd, _FITRIM, struct.pack("QQQ", 0, 2**64 - 1, 0))
    finally:
        os.close(fd)


def filesystem_magic(path: Path) -> int:
    status = (ctypes.c_long * 32)()
    _check(_libc.statfs(os.fsencode(path), status))
    return int(status[0])


def read_setting(path: str) -> bytes:
    """Read the first 4 KiB of a file in /proc or /sys."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def write_setting(path: str, value: object) -> None:
    """Write to a file in /proc or /sys. A Python file object would make many more system calls."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)
