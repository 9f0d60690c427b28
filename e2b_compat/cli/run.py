"""`e2b-compat run`."""

import collections
import contextlib
import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from e2b_compat.client_file import OVERRIDES, ClientFile, invoking_uid
from e2b_compat.server.launcher import await_templates, start_server
from e2b_compat.settings import Settings, UsageError
from e2b_compat.tables import print_table

ALREADY_SERVING = 3
_GAP_FIELDS = ("kind", "what", "client")


def run_command(settings: Settings, command: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _server(settings) as client:
        await_templates(client, settings.templates)
        environment = {name: value for name, value in os.environ.items() if name not in OVERRIDES}
        environment |= client.variables(settings.data_path)
        gaps_before = _gaps(client)
        try:
            child = subprocess.Popen(command, **_as_invoking_user(environment))
        except OSError as error:
            print(f"e2b-compat: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the child too.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: child.send_signal(received))
        status = child.wait()
        if met := _gaps(client) - gaps_before:
            print("e2b-compat: the command met what this server lacks:", file=sys.stderr)
            rows = [dict(zip(_GAP_FIELDS, gap, strict=True), count=n) for gap, n in met.items()]
            print_table(rows, sys.stderr)
    return status if status >= 0 else 128 - status


def _gaps(client: ClientFile) -> collections.Counter[tuple[str, ...]]:
    try:
        gaps = client.get("/gaps")
    except (UsageError, OSError):  # The command may have stopped the server, or revoked the key.
        gaps = []
    return collections.Counter({tuple(map(gap.get, _GAP_FIELDS)): gap["count"] for gap in gaps})


def _as_invoking_user(environment: dict[str, str]) -> dict[str, Any]:
    if invoking_uid() == os.geteuid():
        return {"env": environment}
    user = pwd.getpwuid(invoking_uid())
    return {
        "env": environment | {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name},
        "user": user.pw_uid,
        "group": user.pw_gid,
        "extra_groups": os.getgrouplist(user.pw_name, user.pw_gid),
    }


@contextlib.contextmanager
def _server(settings: Settings) -> Iterator[ClientFile]:
    """Yield the client file of the data directory's server.

    If no server is running, start one, and stop it on exit.
    """
    server: subprocess.Popen[bytes] | None = None
    try:
        while not ((client := ClientFile.read(settings.data_path)) and client.server_answers()):
            if os.geteuid() != 0:
                raise UsageError(
                    "no server is running; start one, or let this start it by using sudo"
                )
            # Another server holds the data directory, and is starting or stopping.
            if server and server.poll() == ALREADY_SERVING:
                time.sleep(2)
                server = None
            elif server and server.returncode is not None:
                raise UsageError("the server did not start")
            server = server or start_server(settings)
            time.sleep(0.05)
        yield client
    finally:
        if server:
            server.terminate()
            server.wait()
