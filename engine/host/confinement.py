"""How the server's unprivileged processes are started, and how they give up root's rights."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.host import syscalls
from engine.host.syscalls import die_with_parent as die_with_parent

_SOURCE_ROOT = str(Path(__file__).parents[2])
_READ_ONLY, _NO_SUID_OR_DEVICES, _NO_EXEC = 1, 6, 8
_REMOUNT, _BIND, _RECURSIVE_PRIVATE = 32, 4096, 0x44000
# Where a confined process finds its own directory. No Python is installed under this path.
HOME = Path("/.home")
# Left to itself, glibc returns a stream's buffers to the kernel after each piece and faults them in
# again for the next, which doubles the CPU time of an upload.
_MALLOC_TUNING = f"glibc.malloc.mmap_threshold={2 * 2**20}:glibc.malloc.trim_threshold={8 * 2**20}"


def start_python(
    module: str,
    uid: int,
    sockets: Sequence[socket.socket],
    environment: dict[str, str],
    also_pass: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Run a module's `main`, whose arguments from the second on are `uid` and the sockets."""
    program = f"import sys; sys.path.insert(0, sys.argv[1]); from {module} import main; main()"
    fds = [each.fileno() for each in sockets]
    return subprocess.Popen(
        [sys.executable, "-I", "-c", program, _SOURCE_ROOT, *map(str, [uid, *fds])],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        env={"GLIBC_TUNABLES": _MALLOC_TUNING, **environment},
        pass_fds=[*fds, *also_pass],
        start_new_session=True,
    )


@contextlib.contextmanager
def own_process_namespace() -> Iterator[None]:
    """Give the one process that this block starts a PID namespace of its own.

    It then sees no other process, and whatever it starts ends with it. Never await in the block.
    """
    ours = os.open("/proc/thread-self/ns/pid", os.O_RDONLY)
    try:
        syscalls.unshare_processes()
        try:
            yield
        finally:
            syscalls.set_process_namespace(ours)
    finally:
        os.close(ours)


def give_up_network() -> None:
    """Move to an empty network namespace. Sockets that are already open go on working."""
    syscalls.unshare_network()


def give_up_rights(uid: int, home: Path | None = None) -> None:
    """Become `uid` for good, with no capabilities and almost no files.

    What remains is Python and the system's programs, read-only, an empty /tmp, and `home` at
    `HOME`. Call this before starting any thread.
    """
    syscalls.unshare_all_but_network()
    syscalls.mount("none", "/", None, _RECURSIVE_PRIVATE)
    # Python may live under a directory that only root can enter, and imports some things late.
    wanted = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix} - {"/"}
    mounts = [(path, path, _READ_ONLY) for path in sorted(wanted) if os.path.isdir(path)]
    mounts += [(str(home), str(HOME), _NO_EXEC)] if home else []
    opened = [(os.open(source, os.O_PATH), target, flags) for source, target, flags in mounts]
    root = Path("/dev")  # Any directory would do; it is only covered in this namespace.
    syscalls.mount("confined", str(root), "tmpfs", _NO_SUID_OR_DEVICES, "size=4M,mode=755")
    os.umask(0o022)
    for fd, path, flags in opened:
        target = root / path.lstrip("/")
        with contextlib.suppress(FileExistsError):
            target.mkdir(parents=True)
        syscalls.mount(f"/proc/self/fd/{fd}", str(target), None, _BIND)
        syscalls.mount("none", str(target), None, _REMOUNT | _BIND | flags | _NO_SUID_OR_DEVICES)
        os.close(fd)
    (root / "tmp").mkdir(exist_ok=True)
    os.chown(root / "tmp", uid, uid)
    syscalls.replace_root(str(root))
    syscalls.drop_capability_bounds()
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    syscalls.drop_capabilities()
    syscalls.forbid_new_privileges_and_dumps()
