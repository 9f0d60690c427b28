"""The C library of the runtime drive, for calls that Python does not wrap."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, path: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result
