"""The server that `e2b-compat redteam` starts for itself."""

import contextlib
import subprocess
from pathlib import Path

from msgspec.structs import replace

import e2b_compat
from e2b_compat.redteam.trial import Changes
from e2b_compat.server.launcher import await_server, start_server
from e2b_compat.settings import Settings, UsageError


class OwnServer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.data = settings, settings.data_path
        self.log = self.data / "server.log"
        self._changes: Changes = {}
        self._process: subprocess.Popen[bytes] | None = None

    def run_with(self, changes: Changes) -> None:
        if changes != self._changes or not self._process or self._process.poll() is not None:
            self._changes = changes
            self.restart()

    def restart(self) -> None:
        self.stop()
        with self.log.open("a") as log:
            self._process = start_server(replace(self._settings, **self._changes), log)
        if not await_server(self._process, self._settings):
            said = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(f"the red team's server did not start: {said}")
        e2b_compat.configure(self.data)

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()
        self._process = None

    def gateway_pid(self) -> int | None:
        threads = Path(f"/proc/{self._process.pid}/task").iterdir() if self._process else ()
        for thread in threads:
            with contextlib.suppress(OSError):  # It has ended.
                for pid in (thread / "children").read_text().split():
                    if b"engine.egress.gateway" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        return int(pid)
        return None
