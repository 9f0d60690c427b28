"""Start a process as another user, in the workload cgroup, without copying envd.

`subprocess` falls back to a full fork when it changes user, and cannot choose a cgroup. glibc's
`posix_spawn` can, and it gives the child the calling thread's real ids, which Linux lets one
thread change for itself.
"""

import ctypes
import errno
import functools
import os
import struct
from collections.abc import Mapping, Sequence

from envd.accounts import Account
from envd.libc import checked, libc

WORKLOAD_CGROUP = "/sys/fs/cgroup/system.slice"  # Commands share its limit with systemd's services.
_COMMANDS_CGROUP = f"{WORKLOAD_CGROUP}/commands"
_BUSYBOX = "/.runtime/bin/busybox"
_BASH = "/.runtime/bin/bash"
_RESETIDS, _SETSIGDEF, _SETSIGMASK, _SETSID, _SETCGROUP = 0x01, 0x04, 0x08, 0x80, 0x100
_OPAQUE_BYTES = 1024  # More than any of glibc's spawn structures.
_NOT_RUNNABLE = (errno.ENOENT, errno.EACCES, errno.ENOEXEC, errno.ENOTDIR, errno.ELOOP)
# The library's wrappers of setgroups, setresuid and setresgid would change every thread.
_ID_SYSCALLS = {"x86_64": (116, 117, 119), "aarch64": (159, 147, 149)}
_SETGROUPS, _SETRESUID, _SETRESGID = _ID_SYSCALLS[os.uname().machine]
_Buffer = ctypes.c_char * _OPAQUE_BYTES


def spawn(
    argv: Sequence[str],
    variables: Mapping[str, str],
    cwd: str,
    account: Account,
    stdio: Sequence[int] | str,
) -> int:
    """Start a process in a new session, and return its pid.

    `stdio` is three descriptors or a terminal's path.
    """
    environment = _environment(tuple(variables.items()))
    program = _BASH if argv[0] == "/bin/bash" and not os.path.exists(argv[0]) else argv[0]
    pid, actions, attributes = ctypes.c_int(), _Buffer(), _attributes()

    def attempt(path: str, arguments: Sequence[str]) -> int:
        result: int = libc.posix_spawn(
            ctypes.byref(pid), path.encode(), actions, attributes, _strings(arguments), environment
        )
        return result

    libc.posix_spawn_file_actions_init(actions)
    try:
        _add_actions(actions, cwd, stdio)
        _set_thread_ids(account.uid, account.gid, account.groups())
        error = attempt(program, argv) if "/" in program else errno.ENOENT
        if error in _NOT_RUNNABLE:
            # A shell searches PATH, and reports a bad program as users expect: status 126 or 127.
            script = 'program=$(which -- "$1") && shift && exec "$program" "$@"; exec "$@"'
            error = attempt(_BUSYBOX, ["sh", "-c", script, "sh", *argv])
    finally:
        _set_thread_ids(0, 0, [])
        libc.posix_spawn_file_actions_destroy(actions)
    if error:
        raise OSError(error, os.strerror(error), cwd if error in _NOT_RUNNABLE else None)
    return pid.value


@functools.lru_cache(maxsize=2)
def _environment(variables: tuple[tuple[str, str], ...]) -> object:
    for name, _ in variables:
        if not name or "=" in name:
            raise ValueError(f"invalid environment variable name {name!r}")
    return _strings([f"{name}={value}" for name, value in variables])


def _strings(items: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    if any("\0" in item for item in items):
        raise ValueError("a command, argument or variable holds a NUL character")
    return (ctypes.c_char_p * (len(items) + 1))(*(os.fsencode(item) for item in items), None)


def _attributes() -> object:
    try:
        return _attributes_for(os.stat(_COMMANDS_CGROUP).st_ino)
    except FileNotFoundError:  # Root may have unmounted or removed it.
        return _attributes_for(None)


@functools.cache
def _attributes_for(cgroup_inode: int | None) -> object:
    attributes, flags = _Buffer(), _RESETIDS | _SETSIGDEF | _SETSIGMASK | _SETSID
    libc.posix_spawnattr_init(attributes)
    libc.posix_spawnattr_setsigdefault(attributes, b"\xff" * 128)  # Python ignores SIGPIPE.
    if cgroup_inode is not None:
        libc.posix_spawnattr_setcgroup_np(attributes, os.open(_COMMANDS_CGROUP, os.O_DIRECTORY))
        flags |= _SETCGROUP
    libc.posix_spawnattr_setflags(attributes, flags)
    return attributes


def _add_actions(actions: object, cwd: str, stdio: Sequence[int] | str) -> None:
    libc.posix_spawn_file_actions_addchdir_np(actions, os.fsencode(cwd))
    if isinstance(stdio, str):
        # When the new session's leader opens the terminal, it becomes the controlling terminal.
        libc.posix_spawn_file_actions_addopen(actions, 0, stdio.encode(), os.O_RDWR, 0)
        stdio = (0, 0, 0)
    for target, source in enumerate(stdio):
        libc.posix_spawn_file_actions_adddup2(actions, source, target)


def _set_thread_ids(uid: int, gid: int, groups: list[int]) -> None:
    checked(libc.syscall(_SETGROUPS, len(groups), struct.pack(f"{len(groups)}I", *groups)))
    checked(libc.syscall(_SETRESGID, gid, 0, 0))
    checked(libc.syscall(_SETRESUID, uid, 0, 0))
