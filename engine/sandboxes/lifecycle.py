"""The states of a sandbox, and the changes that each state allows.

Every operation looks its change up here before it begins, and no record is written or deleted
unless this table has a change that leads from the old state to the new.
"""

import enum

from engine.records import EventKind


class Phase(enum.StrEnum):
    """The three states that are stored, and the two in which a sandbox has no record."""

    NEW = "new"
    RUNNING = "running"
    PAUSED = "paused"
    SUSPENDED = "suspended"
    ENDED = "ended"


class Change(enum.Enum):
    START = enum.auto()  # A create, or one child of a fork.
    ADJUST = enum.auto()  # A new timeout or network policy.
    SAVE = enum.auto()  # A snapshot, or the source of a fork.
    SET_RETENTION = enum.auto()
    ROLL_BACK = enum.auto()
    PAUSE = enum.auto()
    CONNECT = enum.auto()  # Resumes the sandbox if need be. Traffic and a restart do it too.
    SUSPEND = enum.auto()  # The server stops.
    STAY_PAUSED = enum.auto()  # After a restart it cannot run again, or its time is up.
    END = enum.auto()  # It is killed, it expires, or its VM is lost.


TRANSITIONS: dict[Phase, dict[Change, Phase]] = {
    Phase.NEW: {Change.START: Phase.RUNNING},
    Phase.RUNNING: {
        Change.ADJUST: Phase.RUNNING,
        Change.SAVE: Phase.RUNNING,
        Change.SET_RETENTION: Phase.RUNNING,
        Change.ROLL_BACK: Phase.RUNNING,
        Change.CONNECT: Phase.RUNNING,
        Change.PAUSE: Phase.PAUSED,
        Change.SUSPEND: Phase.SUSPENDED,
        Change.END: Phase.ENDED,
    },
    Phase.PAUSED: {
        Change.SET_RETENTION: Phase.PAUSED,
        Change.ROLL_BACK: Phase.PAUSED,
        Change.CONNECT: Phase.RUNNING,
        Change.END: Phase.ENDED,
    },
    Phase.SUSPENDED: {
        Change.SET_RETENTION: Phase.SUSPENDED,
        Change.ROLL_BACK: Phase.SUSPENDED,
        Change.CONNECT: Phase.RUNNING,
        Change.STAY_PAUSED: Phase.PAUSED,
        Change.END: Phase.ENDED,
    },
    Phase.ENDED: {},
}


def allows(phase: Phase, change: Change) -> bool:
    return change in TRANSITIONS[phase]


def event_kind(old: Phase, new: Phase) -> EventKind:
    """Name the event of a step that leaves the sandbox with a record."""
    if old is Phase.NEW:
        return "created"
    if (old is Phase.RUNNING) == (new is Phase.RUNNING):
        return "updated"
    return "resumed" if new is Phase.RUNNING else "paused"


def require_step(old: Phase, new: Phase) -> None:
    """Raise an error unless a change leads from `old` to `new`. Only a bug can cause that."""
    if new not in TRANSITIONS[old].values():
        raise RuntimeError(f"a sandbox cannot go from {old} to {new}")
