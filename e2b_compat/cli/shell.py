"""`e2b-compat sandboxes shell`: this terminal, joined to one in a sandbox."""

import contextlib
import logging
import os
import shutil
import signal
import sys
import termios
import threading
import tty

from e2b import CommandExitException, PtySize, Sandbox, SandboxException

import e2b_compat
from e2b_compat.settings import Settings, UsageError

_END_OF_INPUT = b"\x04"


def open_shell(settings: Settings, key: str, sandbox_id: str, user: str | None) -> int:
    """Run a shell in a sandbox, and return its exit status.

    Like any connect, this resumes a paused sandbox.
    """
    logging.disable(logging.ERROR)
    e2b_compat.configure(settings.data_path)
    try:
        return _attach(Sandbox.connect(sandbox_id, api_key=key), user)
    except CommandExitException as error:
        return int(error.exit_code)
    except Exception as error:  # The SDK's exceptions have no common base.
        raise UsageError(str(error)) from None


def _attach(sandbox: Sandbox, user: str | None) -> int:
    def size() -> PtySize:
        columns, rows = shutil.get_terminal_size()
        return PtySize(rows=rows, cols=columns)

    def forward_input() -> None:
        with contextlib.suppress(SandboxException, OSError):
            while data := os.read(0, 4096):
                sandbox.pty.send_stdin(handle.pid, data)
            sandbox.pty.send_stdin(handle.pid, _END_OF_INPUT)

    def on_resize(*_: object) -> None:
        threading.Thread(target=sandbox.pty.resize, args=(handle.pid, size()), daemon=True).start()

    def display(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()

    handle = sandbox.pty.create(size(), user=user, timeout=0)
    with contextlib.ExitStack() as stack:
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
        signal.signal(signal.SIGWINCH, on_resize)
        threading.Thread(target=forward_input, daemon=True).start()
        return int(handle.wait(on_pty=display).exit_code)
