"""Starts the egress gateway, and is how it gives up its rights."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from engine.host import syscalls
from engine.host.cgroups import Cgroup

_CPUS, _MEMORY_MIB = 2, 2048
_SOURCE_ROOT = str(Path(__file__).parents[2])
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]);"
    "from engine.egress.gateway.main import main; main()"
)
_READ_ONLY, _NO_SUID_OR_DEVICES, _REMOUNT, _BIND, _RECURSIVE_PRIVATE = 1, 6, 32, 4096, 0x44000


class GatewayProcess:
    def __init__(self, name: str, uid: int) -> None:
        self._uid, self._cgroup = uid, Cgroup.root().child(f"{name}-gateway")
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self) -> tuple[socket.socket, socket.socket]:
        """Return its channels for messages and descriptors. It exits when they close. Blocks."""
        control, their_control = socket.socketpair()
        descriptors, their_descriptors = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptors.setblocking(False)
        with self._lock, their_control, their_descriptors:
            self._cgroup.create(_CPUS, _MEMORY_MIB)
            fds = [their_control.fileno(), their_descriptors.fileno()]
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-c", _PROGRAM, _SOURCE_ROOT, *map(str, [self._uid, *fds])],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                env={
                    name: value
                    for name, value in os.environ.items()
                    if name.startswith("SSL_CERT_")
                },
                pass_fds=fds,
                start_new_session=True,
            )
            self._cgroup.add(self._child.pid)
        return control, descriptors

    def stop(self) -> None:
        """Blocks. Safe to repeat."""
        with self._lock:
            self._cgroup.destroy()
            if self._child:
                self._child.kill()
                self._child.wait()
            self._child = None


def give_up_rights(uid: int) -> None:
    """Leave this process no rights, and no files but Python, the system's and an empty /tmp."""
    syscalls.unshare_all_but_network()
    syscalls.mount("none", "/", None, _RECURSIVE_PRIVATE)
    # Python may live under a directory that only root can enter, and imports some things late.
    wanted = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix} - {"/"}
    sources = {path: os.open(path, os.O_PATH) for path in sorted(wanted) if os.path.isdir(path)}
    root = Path("/dev")  # Any directory would do; it is only covered in this namespace.
    syscalls.mount("gateway", str(root), "tmpfs", _NO_SUID_OR_DEVICES, "size=4M,mode=755")
    os.umask(0o022)
    for path, fd in sources.items():
        target = root / path.lstrip("/")
        with contextlib.suppress(FileExistsError):
            target.mkdir(parents=True)
        syscalls.mount(f"/proc/self/fd/{fd}", str(target), None, _BIND)
        syscalls.mount(
            "none", str(target), None, _REMOUNT | _BIND | _READ_ONLY | _NO_SUID_OR_DEVICES
        )
        os.close(fd)
    (root / "tmp").mkdir(exist_ok=True)
    os.chown(root / "tmp", uid, uid)
    syscalls.replace_root(str(root))
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    syscalls.forbid_new_privileges_and_dumps()
