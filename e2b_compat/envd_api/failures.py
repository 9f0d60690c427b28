"""How a failed RPC is described to its client."""

from collections.abc import Mapping

import engine
from e2b_compat.envd_api.envelopes import RpcError
from e2b_compat.http.errors import ApiError

FAILURES = (RpcError, ApiError, engine.EngineError, TimeoutError)
STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "aborted": 409,
    "resource_exhausted": 429,
    "data_loss": 500,
    "internal": 500,
    "unknown": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
_CODES = {408: "deadline_exceeded", 429: "resource_exhausted"}
# "Was not found" stops the SDK from probing /health, which could resume the sandbox.
_PAUSED = "The sandbox was not found running: it was paused, not killed"


def describe(error: Exception) -> dict[str, str]:
    code, message = "internal", str(error)
    if isinstance(error, RpcError | engine.GuestRefusal):
        code = error.code if error.code in STATUSES else "internal"
    elif isinstance(error, TimeoutError):
        code, message = "deadline_exceeded", "the call's deadline passed"
    elif isinstance(error, ApiError):
        code = _CODES.get(error.status, "invalid_argument")
    elif isinstance(error, engine.InvalidRequest):
        code = "invalid_argument"
    elif isinstance(error, engine.HostFull | engine.StoreFull):
        code = "resource_exhausted"
    elif isinstance(error, engine.SandboxDamaged):
        code = "data_loss"
    elif isinstance(error, engine.GuestPaused):
        code, message = "unavailable", _PAUSED
    elif isinstance(error, engine.GuestUnavailable | engine.GuestUnresponsive):
        code = "unavailable"
    return {"code": code, "message": message}


def describe_ending(
    error: engine.GuestUnavailable, now: engine.SandboxStatus | None, headers: Mapping[str, str]
) -> dict[str, str]:
    """Describe a call whose VM went away under it. `now` is what has become of the sandbox."""
    if now and now.paused:
        return {"code": "unavailable", "message": _PAUSED}
    if now and now.serving:
        return describe(error)
    # The JavaScript SDK up to 2.52 blames a timeout for every `unavailable`. It takes `unknown`
    # with the word "terminated" for a broken connection, which is how a kill looks at E2B.
    in_javascript = "e2b-js-sdk/" in headers.get("user-agent", "") or "origin" in headers
    message = f"terminated, as {error} (the sandbox was killed or reached its end of life)"
    return {"code": "unknown" if in_javascript else "unavailable", "message": message}
