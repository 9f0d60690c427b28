"""Named points at which tests make the server fail.

They are inert unless SANDBOX_FAILPOINTS names a directory. A file there with a point's name fires
once. It holds `kill`, `bug`, `sleep SECONDS`, or the name of an errno such as `ENOSPC`.
"""

import asyncio
import errno
import os
import signal
from pathlib import Path

_DIRECTORY = os.environ.get("SANDBOX_FAILPOINTS")


async def failpoint(name: str) -> None:
    if not _DIRECTORY:
        return
    trigger = Path(_DIRECTORY, name)
    try:
        action, *arguments = trigger.read_text().split()
        trigger.unlink()
    except FileNotFoundError:
        return
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "bug":
        raise RuntimeError(f"a bug at {name}")
    elif action == "sleep":
        await asyncio.sleep(float(arguments[0]))
    else:
        number = getattr(errno, action)
        raise OSError(number, os.strerror(number))
