"""The ways in which the engine says no. Each message is fit to show to the caller."""

import contextlib
import errno
from collections.abc import Iterator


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


class StoreFull(EngineError):
    pass


class SandboxStalled(StoreFull):
    """It is frozen until there is room for what it writes."""


class SandboxDamaged(EngineError):
    """The host has lost a write to its disk."""


class CheckpointUnusable(EngineError):
    """A checkpoint is damaged, or cannot resume on this host."""


class TemplateNotReady(EngineError):
    pass


class StepFailed(EngineError):
    """A template's own image, step or command is at fault."""


class ShuttingDown(EngineError):
    pass


class HostError(EngineError):
    """The host, a VMM or the store failed at something that should work."""


class GuestUnresponsive(EngineError):
    """The VM runs, but its daemon did not answer in time."""


class GuestUnavailable(EngineError):
    """The connection to the guest failed or ended."""


class GuestPaused(GuestUnavailable):
    """The connection ended because the sandbox was paused."""


class PortClosed(GuestUnavailable):
    pass


class GuestRefusal(EngineError):
    """The daemon's own answer. `code` is that of `wire.Failure`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def is_out_of_space(error: BaseException) -> bool:
    """VMMs report it only in words."""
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
