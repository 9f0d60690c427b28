"""How a failed operation is reported to the host."""

import errno

from envd import wire

_CODES = {
    errno.ENOENT: "not_found",
    errno.EEXIST: "already_exists",
    errno.EISDIR: "invalid_argument",
    errno.ENOTDIR: "invalid_argument",
    errno.ENAMETOOLONG: "invalid_argument",
    errno.E2BIG: "invalid_argument",
    errno.ELOOP: "failed_precondition",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.ENOSPC: "no_space",
    errno.EDQUOT: "no_space",
    errno.EMFILE: "resource_exhausted",
    errno.EAGAIN: "resource_exhausted",
    errno.ENOMEM: "resource_exhausted",
}


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def printable(text: str) -> str:
    """Replace the bytes that are not UTF-8. File names may hold them, but the wire cannot."""
    return (
        text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="replace")
    )


def as_failure(error: Exception) -> wire.Failure:
    if isinstance(error, Refusal):
        code, message = error.code, str(error)
    elif isinstance(error, OSError):
        code = _CODES.get(error.errno or 0, "internal")
        reason = (error.strerror or str(error)).lower()
        message = f"{reason}: {error.filename}" if error.filename else reason
    elif isinstance(error, ValueError | OverflowError):
        code, message = "invalid_argument", str(error)
    else:
        code, message = "internal", repr(error)
    return wire.Failure(code, printable(message[:8192]))
