"""One command or terminal, from its start until its exit status is known."""

import contextlib
import fcntl
import io
import os
import select
import signal
import struct
import termios
import threading
import time

from envd import accounts, identity, memory, wire
from envd.connection import Connection
from envd.errors import Refusal
from envd.output import OutputLog
from envd.spawn import spawn

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_READ_BYTES = 64 * 1024
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # A shell reports a killed child as 128 + signal.
_OUT_OF_MEMORY = b"Killed: the sandbox ran out of memory"
_MAX_POLL_MS = 3_600_000


class Process:
    def __init__(self, request: wire.Start) -> None:
        self.request = request
        self.log = OutputLog(self._wake)
        self.finished = threading.Event()
        self.finished_at = 0.0
        self.exit_reported = False
        timeout_ms = request.timeout_ms
        self._deadline = None if timeout_ms is None else time.monotonic() + timeout_ms / 1000
        self._lock = threading.Lock()  # Guards the descriptors, and the pid until it is reaped.
        self._input_turn = threading.Lock()
        self._outputs: dict[int, wire.Stream] = {}
        self._input: int | None = None
        self._signalled = self._timed_out = False
        self._earlier_kills = memory.kills()
        self._wakeup = os.eventfd(0)
        try:
            self.pid = self._spawn()
        except BaseException:
            self._close([self._wakeup, *self._outputs])
            raise

    @property
    def running(self) -> bool:
        overdue = self._deadline is not None and time.monotonic() >= self._deadline
        return not (self._timed_out or overdue or self.finished.is_set())

    def outwait_deadline(self, due_by: float) -> None:
        """If the process's deadline is no later than `due_by`, wait until it ends or times out."""
        deadline = self._deadline
        if deadline is not None and deadline <= due_by:
            self.finished.wait(deadline - time.monotonic())

    def supervise(self) -> None:
        """Collect output until the process ends. Runs in a thread of its own."""
        pidfd = os.pidfd_open(self.pid)
        exited = False
        while not exited or (self._outputs and not self._signalled and not self.request.terminal):
            watched = [self._wakeup, *([] if exited else [pidfd])]
            for fd in self._poll([*watched, *(self._outputs if self.log.has_room() else ())]):
                if fd == pidfd:
                    exited = True
                elif fd == self._wakeup:
                    os.eventfd_read(fd)
                else:
                    self._collect(fd)
            if self._deadline is not None and time.monotonic() >= self._deadline:
                self._timed_out, self._deadline = True, None
                self.signal(signal.SIGKILL)
        self._finish()
        self._close([pidfd, self._wakeup])
        self._discard_remaining_output()

    def signal(self, number: int) -> None:
        """Signal the process group.

        A daemon that began its own session is no longer in the group.
        """
        with self._lock:
            if not self.finished.is_set():
                self._signalled = True
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, number)
        self._wake()

    def write(self, data: bytes, terminal: bool, connection: Connection) -> None:
        if terminal != bool(self.request.terminal):
            has = "a terminal: send pty input" if self.request.terminal else "no terminal"
            raise Refusal("failed_precondition", f"process {self.pid} has {has}")
        with self._input_turn, self._borrow_input() as pipe:
            rest = memoryview(data)
            while rest:
                connection.wait_for(pipe.fileno(), select.POLLOUT)
                if self.finished.is_set():
                    raise Refusal("not_found", f"process {self.pid} has ended")
                rest = rest[pipe.write(rest) or 0 :]

    def close_stdin(self) -> None:
        if self.request.terminal:
            raise Refusal("failed_precondition", "a terminal has no stdin to close; send Ctrl-D")
        self._close([])

    def resize(self, size: wire.TerminalSize) -> None:
        if not self.request.terminal:
            raise Refusal("failed_precondition", f"process {self.pid} has no terminal")
        with self._borrow_input() as terminal:
            _set_size(terminal.fileno(), size)

    def _spawn(self) -> int:
        command, sandbox = self.request.command, identity.current()
        account = accounts.find(self.request.user)
        cwd = account.resolve(command.cwd or sandbox.workdir)
        if not os.path.isdir(cwd):
            raise Refusal("invalid_argument", f"cwd '{cwd}' does not exist")
        variables = {"PATH": _PATH, "HOME": account.home, "USER": account.name}
        variables |= {"LOGNAME": account.name, **sandbox.variables, **command.variables}
        child_fds: list[int] = []
        try:
            self._open_stdio(child_fds)
            for fd in child_fds:
                os.fchown(fd, account.uid, account.gid)  # Lets the user reopen /dev/stdout.
            for fd in [*self._outputs, *([] if self._input is None else [self._input])]:
                os.set_blocking(fd, False)
            stdio: list[int] | str = child_fds
            if self.request.terminal:
                stdio = os.ttyname(child_fds[0])
            elif not self.request.stdin:
                child_fds.insert(0, os.open(os.devnull, os.O_RDONLY))
            return spawn([command.program, *command.args], variables, cwd, account, stdio)
        finally:
            for fd in child_fds:
                os.close(fd)

    def _open_stdio(self, child_fds: list[int]) -> None:
        if self.request.terminal:
            master, slave = os.openpty()
            child_fds.append(slave)
            self._outputs[master] = "pty"
            self._input = os.dup(master)
            _set_size(master, self.request.terminal)
            return
        if self.request.stdin:
            read_end, self._input = os.pipe()
            child_fds.append(read_end)
        streams: tuple[wire.Stream, ...] = ("stdout", "stderr")
        for stream in streams:
            read_end, write_end = os.pipe()
            self._outputs[read_end] = stream
            child_fds.append(write_end)

    def _borrow_input(self) -> io.FileIO:
        with self._lock:
            if self._input is None:
                raise Refusal(
                    "failed_precondition",
                    f"stdin of process {self.pid} is closed or was not enabled at its start",
                )
            return io.FileIO(os.dup(self._input), "w")

    def _poll(self, fds: list[int]) -> list[int]:
        poller = select.poll()
        for fd in fds:
            poller.register(fd, select.POLLIN)
        timeout_ms = None
        if self._deadline is not None:
            timeout_ms = min(max(0.0, self._deadline - time.monotonic()) * 1000, _MAX_POLL_MS)
        return [fd for fd, _ in poller.poll(timeout_ms)]

    def _collect(self, fd: int) -> bool:
        """Read from `fd` once, and return whether there was any data."""
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # A terminal's end of file is EIO.
            data = b""
        if not data:
            del self._outputs[fd]
            os.close(fd)
        elif not self.finished.is_set():
            self.log.append(self._outputs[fd], data)
        return bool(data)

    def _finish(self) -> None:
        for fd in list(self._outputs):
            for _ in range(32):  # Bounded, as a surviving child may still be writing.
                if not self._collect(fd):
                    break
        # Reaped only now: until then the zombie keeps the group's id from being reused.
        with self._lock:
            status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.finished_at, self._deadline = time.monotonic(), None
            self.finished.set()
        killed = status in _KILLED and not self._signalled
        out_of_memory = killed and memory.kills() > self._earlier_kills
        if out_of_memory and self.request.terminal:
            self.log.append("pty", _OUT_OF_MEMORY + b"\r\n")
        elif out_of_memory:  # The SDK's exception shows stderr, and nothing else.
            self.log.append("stderr", _OUT_OF_MEMORY + b"\n")
        code, number = (status, None) if status >= 0 else (None, -status)
        self.log.finish(code, number, self._timed_out, out_of_memory)

    def _discard_remaining_output(self) -> None:
        """Read and discard output until every writer has closed the pipes.

        A daemon that inherited them would die of SIGPIPE if we closed them first.
        """
        if self.request.terminal:
            self._close(list(self._outputs))
            return
        while self._outputs:
            for fd in self._poll(list(self._outputs)):
                self._collect(fd)

    def _close(self, fds: list[int]) -> None:
        """Close the process's input, and `fds`."""
        with self._lock:
            if self._input is not None:
                fds, self._input = [*fds, self._input], None
            for fd in fds:
                os.close(fd)

    def _wake(self) -> None:
        with self._lock:
            if not self.finished.is_set():
                os.eventfd_write(self._wakeup, 1)


def _set_size(fd: int, size: wire.TerminalSize) -> None:
    if not (0 <= size.rows <= 0xFFFF and 0 <= size.cols <= 0xFFFF):
        raise ValueError("a terminal has at most 65535 rows and columns")
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", size.rows, size.cols, 0, 0))
