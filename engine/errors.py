"""The engine's errors. Each one's message can be shown to the caller."""

import contextlib
import errno
from collections.abc import Iterator

import msgspec


class EngineError(Exception):
    pass


class InvalidRequest(EngineError):
    pass


class NotFound(EngineError):
    pass


class TemplateMissing(NotFound):
    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name  # Without its tag.


class AlreadyExists(EngineError):
    pass


class SandboxPaused(EngineError):
    """The operation needs a running sandbox."""


class HostFull(EngineError):
    """No room for another VM, or for another connection to one."""


class OverQuota(HostFull):
    """The owner, and not the host, is at a limit."""


class OwnerSuspended(EngineError):
    pass


class StoreFull(EngineError):
    pass


class SandboxStalled(StoreFull):
    """The sandbox is frozen until there is room for what it writes."""


class SandboxDamaged(EngineError):
    """The host has lost a write to the sandbox's disk."""


class CheckpointUnusable(EngineError):
    """A checkpoint is damaged, or cannot resume on this host."""


class WrongPlatform(CheckpointUnusable):
    """Saved memory can resume only on a node whose platform is `name`."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class TemplateNotReady(EngineError):
    pass


class StepFailed(EngineError):
    """A template's own image, step or command is at fault."""


class ShuttingDown(EngineError):
    pass


class HostError(EngineError):
    """The host, a VMM or the store failed at something that should work."""


class Unavailable(HostError):
    """A cluster's database, object store or node does not answer. A later try may work."""


class OutcomeUnknown(Unavailable):
    """A node stopped answering during a call, which may or may not have taken effect."""


class Elsewhere(Unavailable):
    """The sandbox is not this node's. Nothing has been done."""


class Conflict(HostError):
    """Another node has changed a record since this one read it."""


class GuestUnresponsive(EngineError):
    """The VM runs, but its daemon did not answer in time."""


class SavedUnresponsive(GuestUnresponsive):
    """The guest did not answer when it was paused, and does not answer now."""


class GuestUnavailable(EngineError):
    """The connection to the guest failed or ended."""


class GuestPaused(GuestUnavailable):
    """The connection ended because the sandbox was paused."""


class PortClosed(GuestUnavailable):
    pass


class GuestRefusal(EngineError):
    """The guest's daemon refused a call. `code` comes from its `wire.Failure`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Failure(msgspec.Struct, frozen=True):
    """An error as a value, which can be sent to another process."""

    kind: str
    message: str
    detail: str = ""

    @classmethod
    def of(cls, error: EngineError) -> "Failure":
        kind = next(each for each in type(error).__mro__ if each.__module__ == __name__)
        return cls(kind.__name__, str(error), getattr(error, "name", getattr(error, "code", "")))

    def error(self) -> EngineError:
        kind: type[EngineError] = globals()[self.kind]
        if kind is GuestRefusal:
            return GuestRefusal(self.detail, self.message)
        named = kind in (TemplateMissing, WrongPlatform)
        return kind(self.message, self.detail) if named else kind(self.message)


def is_out_of_space(error: BaseException) -> bool:
    """Say whether an error comes from a full disk. A VMM reports that only in words."""
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return full or "No space left on device" in str(error)


@contextlib.contextmanager
def explained(step: str) -> Iterator[None]:
    """Turn the operating system's errors into the engine's."""
    try:
        yield
    except (OSError, HostError) as error:
        if is_out_of_space(error):
            raise StoreFull(f"cannot {step}: the server's disk is full") from error
        if isinstance(error, HostError):
            raise
        if isinstance(error, TimeoutError):
            raise HostError(f"cannot {step}: it ran out of time") from error
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
            raise HostFull(
                f"cannot {step}: the host is out of resources ({error.strerror})"
            ) from error
        raise HostError(f"cannot {step}: {error.strerror or repr(error)}") from error
