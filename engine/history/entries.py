"""A sandbox's details: its log, metrics, processes and network audit."""

import enum
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from engine.egress.messages import Decision
from envd import wire

MAX_COMMAND_CHARS = 1000
Moment = Annotated[float, Meta(ge=0, le=2**34)]


class LogEntry(NamedTuple):
    time: float
    level: str
    message: str


class Sample(NamedTuple):
    time: float
    vcpus: int
    cpu_percent: float
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int


class ProcessStart(msgspec.Struct, frozen=True, tag="start", omit_defaults=True):
    time: Moment
    pid: int
    user: Annotated[str, Meta(max_length=64)] = ""
    command: Annotated[str, Meta(max_length=MAX_COMMAND_CHARS)] | None = None
    terminal: bool = False


class ProcessEnd(msgspec.Struct, frozen=True, tag="end", omit_defaults=True):
    time: Moment
    pid: int
    code: int | None = None
    signal: int | None = None
    timed_out: bool = False
    out_of_memory: bool = False

    @classmethod
    def of(cls, time: float, pid: int, status: wire.Exited) -> "ProcessEnd":
        return cls(time, pid, status.code, status.signal, status.timed_out, status.out_of_memory)


class Process(NamedTuple):
    start: ProcessStart
    end: ProcessEnd | None


Entry = LogEntry | Sample | Decision | ProcessStart | ProcessEnd


class EntryKind(enum.IntEnum):
    """These numbers are stored."""

    LOG = 0
    SAMPLE = 1
    DECISION = 2
    PROCESS = 3


KIND_OF: dict[type, EntryKind] = {
    LogEntry: EntryKind.LOG,
    Sample: EntryKind.SAMPLE,
    Decision: EntryKind.DECISION,
    ProcessStart: EntryKind.PROCESS,
    ProcessEnd: EntryKind.PROCESS,
}
DECODERS: dict[EntryKind, msgspec.json.Decoder[Any]] = {
    EntryKind.LOG: msgspec.json.Decoder(list[LogEntry]),
    EntryKind.SAMPLE: msgspec.json.Decoder(list[Sample]),
    EntryKind.DECISION: msgspec.json.Decoder(list[Decision]),
    EntryKind.PROCESS: msgspec.json.Decoder(list[ProcessStart | ProcessEnd]),
}
# For each sandbox. Samples need no limit, since the host decides how often they come.
MOST_KEPT = {EntryKind.LOG: 2000, EntryKind.DECISION: 10_000, EntryKind.PROCESS: 10_000}


def pair_processes(entries: Iterable[ProcessStart | ProcessEnd]) -> list[Process]:
    """Give each start the first end of its pid that follows, unless the pid is used again first.

    An end can be reported twice, or by a fork that inherited the process. Those are left out.
    """
    processes: list[Process] = []
    unfinished: dict[int, int] = {}
    for entry in entries:
        if isinstance(entry, ProcessStart):
            unfinished[entry.pid] = len(processes)
            processes.append(Process(entry, None))
        elif (place := unfinished.pop(entry.pid, None)) is not None:
            processes[place] = Process(processes[place].start, entry)
    return processes
