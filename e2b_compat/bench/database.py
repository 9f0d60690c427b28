"""A PostgreSQL of the benchmark's own. It trusts every client, so it needs the rig's namespace."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import time
from pathlib import Path

from e2b_compat.bench.rig import cpu_seconds
from e2b_compat.server.launcher import children_of
from e2b_compat.settings import UsageError

DEBIAN_HOME = Path("/usr/lib/postgresql")
_MAX_CONNECTIONS = 700  # Four for each of 150 nodes, and the front's.


def find_programs() -> Path | None:
    """Return the directory of the server's programs: on the PATH, or else Debian's newest."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    installed = (each.parent for each in DEBIAN_HOME.glob("[0-9]*/bin/initdb"))
    return max(installed, key=lambda each: float(each.parent.name), default=None)


class Database(contextlib.ExitStack):
    """Apart from the number of connections it has the default settings, so it syncs each commit."""

    def __init__(self, home: Path, port: int) -> None:
        super().__init__()
        self._home, self._port = home, port
        self.url = f"postgresql://bench@127.0.0.1:{port}/postgres"

    def open(self) -> None:
        self._user = pwd.getpwnam("nobody")  # PostgreSQL refuses to run as root.
        self._home.mkdir(mode=0o700)
        os.chown(self._home, self._user.pw_uid, self._user.pw_gid)
        making = ("-D", "data", "-U", "bench", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        if self._spawn("initdb", *making).wait():
            raise self._failure()
        address = ("-h", "127.0.0.1", "-p", str(self._port))
        serving = ("-D", "data", "-k", "", "-N", str(_MAX_CONNECTIONS))
        self._server = self.enter_context(self._spawn("postgres", *address, *serving))
        self.callback(self._server.send_signal, signal.SIGQUIT)
        while not self._is_ready():
            if self._server.poll() is not None:
                raise self._failure()
            time.sleep(0.1)

    def cpu_seconds(self) -> float:
        """Return the CPU time of all its processes, including those that have ended."""
        pid = self._server.pid
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        total = cpu_seconds(pid) + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
        for child in children_of(pid):
            with contextlib.suppress(OSError):
                total += cpu_seconds(child)
        return total

    def _is_ready(self) -> bool:
        """The last line of this file is the server's state."""
        file = self._home / "data/postmaster.pid"
        return file.exists() and file.read_text().split()[-1:] == ["ready"]

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        programs = find_programs()
        assert programs
        user = f"--reuid={self._user.pw_uid}", f"--regid={self._user.pw_gid}", "--clear-groups"
        argv = ["setpriv", *user, "--pdeathsig", "QUIT", str(programs / program), *arguments]
        with (self._home.parent / "postgres.log").open("ab") as log:
            return subprocess.Popen(argv, cwd=self._home, stdout=log, stderr=log, process_group=0)

    def _failure(self) -> UsageError:
        said = " ".join((self._home.parent / "postgres.log").read_text(errors="replace").split())
        return UsageError(
            f"PostgreSQL did not start as the user nobody, who must be able to reach its programs "
            f"and {self._home.parent}: {said[-300:]}"
        )
