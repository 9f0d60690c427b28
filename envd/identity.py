"""What makes one restored copy of a guest a particular sandbox."""

import contextlib
import fcntl
import functools
import os
import struct
import time

import msgspec

from envd import wire
from envd.libc import checked, libc

# On a tmpfs, so that a restarted envd still knows its sandbox and a cold boot does not.
# Services that are older than their sandbox read their variables from it.
_SAVED = "/run/envd/identity"
_MACHINE_ID = "/run/envd/machine-id"  # Mounted on /etc/machine-id.
_BOOT_ID = "/run/envd/boot_id"
_KERNEL_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_MS_BIND = 4096

_current = wire.Identity()


def current() -> wire.Identity:
    return _current


def load_saved() -> None:
    global _current
    with contextlib.suppress(OSError, msgspec.MsgspecError), open(_SAVED, "rb") as file:
        _current = msgspec.json.decode(file.read(), type=wire.Identity)


def assume(request: wire.Init) -> None:
    global _current
    set_clock(request.time_ns)
    _reseed(request.entropy)
    previous, _current = _current, request.identity
    # A full or rearranged filesystem must not keep a sandbox from resuming.
    with contextlib.suppress(OSError):
        _write(_SAVED, msgspec.json.encode(_current))
    if previous.sandbox_id == _current.sandbox_id != "":
        return
    with contextlib.suppress(OSError):
        _write(_MACHINE_ID, os.urandom(16).hex().encode() + b"\n")
    # The kernel draws its boot id at the first read, so only a sandbox's copies inherit one.
    if previous.sandbox_id:
        with contextlib.suppress(OSError):
            _replace_boot_id()


def set_clock(time_ns: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)


def _reseed(entropy: bytes) -> None:
    pool = _opened("/dev/urandom")
    fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
    fcntl.ioctl(pool, _RNDRESEEDCRNG)


def _replace_boot_id() -> None:
    with open("/proc/sys/kernel/random/uuid", "rb") as source:
        _write(_BOOT_ID, source.read())
    if not os.path.samefile(_BOOT_ID, _KERNEL_BOOT_ID):
        checked(libc.mount(_BOOT_ID.encode(), _KERNEL_BOOT_ID.encode(), None, _MS_BIND, None))


def _write(path: str, content: bytes) -> None:
    fd = _opened(path)
    os.pwrite(fd, content, 0)
    if os.lseek(fd, 0, os.SEEK_END) > len(content):
        os.ftruncate(fd, len(content))


@functools.cache
def _opened(path: str) -> int:
    """Kept open, so that a restored guest touches as little of its memory as it can."""
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
