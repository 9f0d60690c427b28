"""The table of processes, and the operations on it."""

import os
import select
import signal
import threading
import time

from envd import wire, workers
from envd.connection import Connection, Hangup
from envd.errors import Refusal
from envd.process import Process

# A finished process is kept this long if its exit was delivered. Otherwise it is kept until a
# listener comes, within the two limits on count and size.
_DELIVERED_EXIT_KEPT_S = 30
_MAX_FINISHED = 1024
_MAX_FINISHED_BYTES = 16 * 1024 * 1024
_REAP_WAIT_S = 5
# A client's timer starts before its request arrives, so it runs out before ours. A process that the
# client saw time out must not be listed as running.
_CLIENTS_LEAD_S = 0.5
_SWEEP_INTERVAL_S = 1  # A sweep takes longer than starting a process.

_lock = threading.Lock()
_table: dict[int, Process] = {}
_swept_at = 0.0


def start(request: wire.Start, connection: Connection) -> None:
    process = Process(request)
    with _lock:
        if time.monotonic() > _swept_at + _SWEEP_INTERVAL_S:
            _forget_old()
        _table.pop(process.pid, None)
        _table[process.pid] = process
    _follow(process, connection, supervise=True)


def attach(request: wire.Attach, connection: Connection) -> None:
    _follow(_find(request.process, finished_too=True), connection)


def list_running(_request: wire.ListProcesses, connection: Connection) -> wire.Done:
    due_by = time.monotonic() + _CLIENTS_LEAD_S
    for process in list(_table.values()):
        process.outwait_deadline(due_by)
        if process.running:
            connection.send(
                wire.ProcessInfo(process.pid, process.request.command, process.request.tag)
            )
    return wire.Done()


def write_input(request: wire.WriteInput, connection: Connection) -> wire.Done:
    _find(request.process).write(request.data, request.terminal, connection)
    return wire.Done()


def close_stdin(request: wire.CloseStdin, _connection: Connection) -> wire.Done:
    _find(request.process).close_stdin()
    return wire.Done()


def send_signal(request: wire.Signal, _connection: Connection) -> wire.Done:
    process = _find(request.process)
    process.signal(request.number)
    if request.number == signal.SIGKILL:
        process.finished.wait(_REAP_WAIT_S)  # Callers expect the pid to be gone on return.
    return wire.Done()


def resize(request: wire.Resize, _connection: Connection) -> wire.Done:
    _find(request.process).resize(request.size)
    return wire.Done()


def unseen_exits() -> list[wire.UnseenExit]:
    """Return the exits that no client has received, and that no earlier call returned."""
    found = []
    for process in list(_table.values()):
        status = process.log.exit
        if status and not (process.exit_reported or process.log.exit_delivered):
            process.exit_reported = True
            seconds_ago = time.monotonic() - process.finished_at
            found.append(wire.UnseenExit(process.pid, seconds_ago, status))
    return found


def _find(selector: wire.Selector, *, finished_too: bool = False) -> Process:
    with _lock:
        _forget_old()
        if selector.pid is not None:
            matches = [_table[selector.pid]] if selector.pid in _table else []
        else:
            matches = [each for each in _table.values() if each.request.tag == selector.tag]
    running = [process for process in matches if process.running]
    if running or (matches and finished_too):
        return (running or matches)[-1]
    name = f"pid {selector.pid}" if selector.pid is not None else f"tag {selector.tag}"
    raise Refusal("not_found", f"process with {name} not found")


def _forget_old() -> None:
    global _swept_at
    _swept_at = time.monotonic()
    finished = [process for process in _table.values() if process.finished_at]
    seen_before = time.monotonic() - _DELIVERED_EXIT_KEPT_S
    count = size = 0
    # Unseen exits come first, so that a run of short commands cannot push one out.
    for process in sorted(finished, key=lambda each: (each.log.exit_delivered, -each.finished_at)):
        count, size = count + 1, size + process.log.size
        expired = process.log.exit_delivered and process.finished_at < seen_before
        if expired or count > _MAX_FINISHED or size > _MAX_FINISHED_BYTES:
            del _table[process.pid]
            count, size = count - 1, size - process.log.size


def _follow(process: Process, connection: Connection, *, supervise: bool = False) -> None:
    """Send events until the host has acknowledged the exit."""
    wakeup = os.eventfd(0)
    listener = process.log.attach(lambda: os.eventfd_write(wakeup, 1))
    try:
        if supervise:
            # Only after attaching, since output may be dropped while there is no listener.
            workers.run(process.supervise)
        connection.send(wire.Started(process.pid))
        poller = select.poll()
        poller.register(wakeup, select.POLLIN)
        poller.register(connection.socket, select.POLLIN)
        last_offset = None
        while True:
            event = process.log.take(listener)
            if event:
                connection.send(event)
            if isinstance(event, wire.Exited):
                last_offset = event.end_offset
            for fd, _ in poller.poll(0 if event else None):
                if fd == wakeup:
                    os.eventfd_read(wakeup)
                    continue
                ack = connection.receive()
                if not isinstance(ack, wire.Ack):
                    raise Hangup
                process.log.acknowledge(ack.offset)
                if ack.offset == last_offset:
                    return
    finally:
        process.log.detach(listener)
        os.close(wakeup)
