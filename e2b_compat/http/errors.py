"""Errors in the shape that E2B's clients parse."""

import logging

import engine
from e2b_compat.http.bodies import JsonResponse

_STATUSES: dict[type[Exception], int] = {
    engine.InvalidRequest: 400,
    engine.OwnerSuspended: 403,
    engine.NotFound: 404,
    engine.SandboxPaused: 404,
    engine.AlreadyExists: 409,
    engine.CheckpointUnusable: 422,
    engine.SandboxDamaged: 422,
    engine.StepFailed: 422,
    engine.HostFull: 429,
    engine.GuestUnavailable: 502,
    engine.GuestUnresponsive: 503,
    engine.ShuttingDown: 503,
    engine.TemplateNotReady: 503,
    engine.Unavailable: 503,
    engine.StoreFull: 507,
}
_REFUSAL_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "resource_exhausted": 429,
    "unimplemented": 501,
    "no_space": 507,
}
_log = logging.getLogger(__name__)


class Abort(Exception):
    """The reply has begun and cannot be finished."""


class ApiError(Exception):
    """An error reply. `retry=False` tells the SDK not to try again, whatever the status."""

    def __init__(self, status: int, message: str, *, retry: bool = True, **fields: object) -> None:
        super().__init__(message)
        self.status, self._retry, self._fields = status, retry, fields

    def body(self) -> dict[str, object]:
        return {"code": self.status, "message": str(self), **self._fields}

    def response(self) -> JsonResponse:
        return JsonResponse(
            self.body(), self.status, None if self._retry else {"Should-Retry": "false"}
        )


class Unsupported(ApiError):
    def __init__(self, feature: str) -> None:
        super().__init__(400, f"{feature} is not supported by e2b-compat; see COMPATIBILITY.md")
        self.feature = feature


def sandbox_not_found(sandbox_id: str) -> ApiError:
    """Return the error for a sandbox that is not running. The SDK looks for these words."""
    return ApiError(502, "The sandbox was not found", sandboxId=sandbox_id)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, engine.GuestRefusal):
        return ApiError(_REFUSAL_STATUSES.get(error.code, 500), str(error))
    if isinstance(error, engine.SavedUnresponsive):
        return ApiError(409, str(error), error_code="sandbox_snapshot_guest_agent_unresponsive")
    status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
    # A failed step's message quotes the user. Stalls and damage were logged when they began.
    quiet = isinstance(error, engine.StepFailed | engine.SandboxStalled | engine.SandboxDamaged)
    if status in (422, 500, 507) and not quiet:
        _log.error("A request failed: %r", str(error))
    # Another try would only wait as long again.
    hopeless = isinstance(error, engine.GuestUnresponsive | engine.TemplateNotReady)
    return ApiError(status, str(error), retry=not hopeless)
