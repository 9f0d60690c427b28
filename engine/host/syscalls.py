"""System calls that Python 3.11 does not wrap."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000
_PUNCH_HOLE_KEEP_SIZE = 0x03


def _check(result: int) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def unshare_network() -> None:
    _check(_libc.unshare(_CLONE_NEWNET))


def set_network_namespace(fd: int) -> None:
    _check(_libc.setns(fd, _CLONE_NEWNET))


def punch_hole(fd: int, offset: int, length: int) -> None:
    _check(_libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_long(offset), ctypes.c_long(length)))
