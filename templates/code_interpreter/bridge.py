"""A Jupyter kernel for languages whose published kernels cannot do what E2B's do.

The kernel runs an evaluator, written in the language itself, which reads one base64 cell from each
line of its input. The evaluator reports to the file named by its first argument. Each line there is
a word and base64 fields: `stdout TEXT`, `stderr TEXT`, `result TEXT`, `error NAME VALUE TRACE`, or
`done`. It also writes `done` once when it has started.
"""

import base64
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

_HOME = Path(__file__).parents[1]
_JAVA = [
    "java",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    f"-XX:SharedArchiveFile={_HOME}/java-evaluator.jsa",
]
_COMMANDS = {
    "javascript": ["node", f"{_HOME}/evaluator.js"],
    # A JVM will not handle a signal that it inherits as ignored.
    "java": ["env", "--default-signal=INT", *_JAVA, "-jar", f"{_HOME}/java-evaluator.jar"],
}


class Bridge(Kernel):
    implementation, implementation_version, banner = "bridge", "1", ""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._language = os.environ.pop("BRIDGE_LANGUAGE")
        self.language_info = {"name": self._language}
        events, their_events = os.pipe()
        their_interrupts, self._interrupts = os.pipe()
        theirs = (their_events, their_interrupts)
        self._evaluator = subprocess.Popen(
            [
                "setpriv",
                "--pdeathsig",
                "KILL",
                *_COMMANDS[self._language],
                *(f"/dev/fd/{fd}" for fd in theirs),
            ],
            stdin=subprocess.PIPE,
            pass_fds=theirs,
            start_new_session=True,
        )
        for fd in theirs:
            os.close(fd)
        self._done, self._failed = threading.Event(), False
        threading.Thread(target=self._relay, args=(events,), daemon=True).start()
        self._done.wait()

    async def do_execute(self, code: str, *_: Any, **_options: Any) -> dict[str, Any]:
        assert self._evaluator.stdin
        self._done.clear()
        self._failed = False
        self._evaluator.stdin.write(base64.b64encode(code.encode()) + b"\n")
        self._evaluator.stdin.flush()
        while not self._done.is_set():
            try:
                self._done.wait()
            except KeyboardInterrupt:
                if self._language == "java":
                    self._evaluator.send_signal(signal.SIGINT)
                else:
                    os.write(self._interrupts, b".")
        return {
            "status": "error" if self._failed else "ok",
            "execution_count": self.execution_count,
        }

    def _relay(self, events: int) -> None:
        with open(events, "rb") as lines:
            for line in lines:
                kind, *encoded = line.decode().rstrip("\n").split(" ")
                self._publish(
                    kind, [base64.b64decode(each).decode(errors="replace") for each in encoded]
                )
        os._exit(1)  # The evaluator has ended, and the context's state with it.

    def _publish(self, kind: str, fields: list[str]) -> None:
        content: dict[str, object]
        if kind == "done":
            self._done.set()
            return
        if kind == "result":
            kind, content = "execute_result", {"data": {"text/plain": fields[0]}, "metadata": {}}
        elif kind == "error":
            self._failed = True
            content = {"ename": fields[0], "evalue": fields[1], "traceback": fields[2:]}
        else:
            kind, content = "stream", {"name": kind, "text": fields[0]}
        self.send_response(self.iopub_socket, kind, content)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    os.environ["BRIDGE_LANGUAGE"] = sys.argv.pop(1)
    IPKernelApp.launch_instance(kernel_class=Bridge)
