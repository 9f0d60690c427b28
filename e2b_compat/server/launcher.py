"""Starts a server as a child of this process, and waits for its templates."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import msgspec

from e2b_compat.client_file import ClientFile
from e2b_compat.settings import Settings, UsageError, flag


def start_server(settings: Settings, log: TextIO | None = None) -> subprocess.Popen[bytes]:
    from e2b_compat.server.configuration import engine_config

    engine_config(settings)  # Here a mistake is blamed on the file, not on the flag made from it.
    if settings.database:  # Its password must not get onto a command line.
        raise UsageError("no front is running; start one with `e2b-compat front`")
    values = msgspec.structs.asdict(settings)
    variables = dict(os.environ)
    if settings.upstream_proxy:  # Nor must this one's.
        variables["E2B_COMPAT_UPSTREAM_PROXY"] = values.pop("upstream_proxy")
    flags = [
        f"{flag(name)}={','.join(value) if isinstance(value, list) else value}"
        for name, value in values.items()
        if value is not None
    ]
    # It stops if this process is killed, and Ctrl-C reaches it only after the command has ended.
    argv = [
        "setpriv",
        "--pdeathsig",
        "TERM",
        sys.executable,
        "-P",
        "-m",
        "e2b_compat",
        "serve",
        *flags,
    ]
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=log or sys.stderr,
        stderr=log,
        env=variables,
        process_group=0,
    )


def await_server(server: subprocess.Popen[bytes], settings: Settings) -> ClientFile | None:
    """Wait until a server that was just started has its templates. Return None if it ends first."""
    while not ((client := ClientFile.read(settings.data_path)) and client.server_answers()):
        if server.poll() is not None:
            return None
        time.sleep(0.02)
    await_templates(client, settings.templates)
    return client


def await_templates(client: ClientFile, names: Sequence[str]) -> None:
    said = None
    while pending := [
        each
        for each in client.get("/built-in-templates")
        if each["name"] in names and each["state"] != "ready"
    ]:
        name, detail = pending[0]["name"], pending[0]["detail"]
        if pending[0]["state"] == "failed":
            raise UsageError(f"the {name} template could not be built: {detail}")
        if said != (name, detail):
            said = name, detail
            print(
                f"e2b-compat: waiting for {name} ({detail}); --templates base would not",
                file=sys.stderr,
            )
        time.sleep(0.5)


def children_of(pid: int, program: str = "") -> list[int]:
    """Return the ids of a process's children, or of those with this text in their command line."""
    children: list[int] = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # It has ended.
            children += map(int, (thread / "children").read_text().split())
    return [each for each in children if _runs(each, program)]


def _runs(pid: int, program: str) -> bool:
    with contextlib.suppress(OSError):  # It has ended.
        return program.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False
