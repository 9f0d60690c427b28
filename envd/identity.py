"""Gives a restored guest its own identity: variables, entropy, time, ids and SSH host key."""

import contextlib
import fcntl
import functools
import os
import signal
import struct
import threading
from collections.abc import Callable

import msgspec

from envd import clock, journal, wire

# On a tmpfs, so that the identity survives a restart of envd but not a cold boot. Services that
# started before their sandbox was created read its variables from this file.
_SAVED = "/run/envd/identity"
_INTRODUCED = "/run/envd/introduced"  # At boot, systemd waits for this file to appear.
_MACHINE_ID = "/run/envd/machine-id"  # Mounted on /etc/machine-id.
_BOOT_ID = "/run/envd/boot_id"  # Mounted over the kernel's boot_id.
_HOST_KEY = "/run/ssh-host-key"
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207

_current = wire.Identity()
_may_be_a_copy = False
_finishing = threading.Lock()


def current() -> wire.Identity:
    return _current


def load_saved() -> None:
    global _current
    with contextlib.suppress(OSError, msgspec.MsgspecError), open(_SAVED, "rb") as file:
        _current = msgspec.json.decode(file.read(), type=wire.Identity)


def expect_copies() -> None:
    """Prepare for a save, after which this guest may be restored as several sandboxes."""
    global _may_be_a_copy
    _may_be_a_copy = True
    clock.prepare()
    journal.prepare()


def assume(request: wire.Init, answer: Callable[[], None]) -> None:
    """Take on the identity in `request`, and call `answer` as soon as the host may go on.

    The remaining work is done after that, and the host's next call waits for it.
    """
    global _current, _may_be_a_copy
    _reseed(request.entropy)
    previous, _current = _current, request.identity
    same_sandbox = previous.sandbox_id == _current.sandbox_id != ""
    # A VM that was booted, or got its ids in the warm pool, has no need of new ones.
    inherited = not same_sandbox and (_may_be_a_copy or previous.sandbox_id)
    _may_be_a_copy = False
    # A full or rearranged filesystem must not keep a sandbox from resuming.
    with contextlib.suppress(OSError):
        _write(_SAVED, msgspec.json.encode(_current))
    clock.set_time(request.time_ns)  # Last, since it wakes systemd.
    with _finishing:
        try:
            answer()
        finally:
            if inherited:
                with contextlib.suppress(OSError):
                    _renew_ids()
            if _current.host_key and not same_sandbox:
                with contextlib.suppress(OSError, ValueError):
                    _install(_current.host_key)
            with contextlib.suppress(OSError):
                _opened(_INTRODUCED)


def wait_until_assumed() -> None:
    with _finishing:
        pass


def _reseed(entropy: bytes) -> None:
    pool = _opened("/dev/urandom")
    fcntl.ioctl(pool, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
    fcntl.ioctl(pool, _RNDRESEEDCRNG)


def _renew_ids() -> None:
    _write(_MACHINE_ID, os.urandom(16).hex().encode() + b"\n")
    _write(_BOOT_ID, os.pread(_opened("/proc/sys/kernel/random/uuid", os.O_RDONLY), 64, 0))
    journal.renew()


def _install(key: wire.HostKey) -> None:
    _write(_HOST_KEY, key.private.encode(), 0o600)
    _write(f"{_HOST_KEY}.pub", key.public.encode())
    # A running sshd has already read the old key, so make it reload.
    if os.access("/run/sshd.pid", os.F_OK):
        with open("/run/sshd.pid", "rb") as file:
            pid = int(file.read())
        if os.readlink(f"/proc/{pid}/exe").endswith("/sshd"):
            os.kill(pid, signal.SIGHUP)


def _write(path: str, content: bytes, mode: int = 0o644) -> None:
    fd = _opened(path, mode=mode)
    os.pwrite(fd, content, 0)
    if os.lseek(fd, 0, os.SEEK_END) > len(content):
        os.ftruncate(fd, len(content))


@functools.cache
def _opened(path: str, flags: int = os.O_WRONLY | os.O_CREAT, mode: int = 0o644) -> int:
    """Return a descriptor for `path`, which stays open for reuse.

    That lets a restored guest touch as little of its memory as it can.
    """
    return os.open(path, flags, mode)
