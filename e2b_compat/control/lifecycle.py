"""Routes that create, change and end one sandbox."""

import logging
from typing import Annotated

import msgspec
from msgspec import Meta, field
from starlette.responses import Response

from e2b_compat.control import idempotency, missing_templates
from e2b_compat.control.call import Call
from e2b_compat.control.creation import MAX_TIMEOUT_S, NewSandbox, Retention
from e2b_compat.control.views import connection_view, described_view
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError, Unsupported, as_api_error
from engine import (
    FORK_OF,
    EngineError,
    OnTimeout,
    SandboxPaused,
    SandboxRecord,
    StepFailed,
    TemplateMissing,
)

MAX_FORKS = 100
_TIMEOUT_S, _OLD_TIMEOUT_S = 300, 15
_INVALID = "the request is invalid; only its client was told why, as that may quote a secret"
_Seconds = Annotated[int, Meta(ge=0)]
_log = logging.getLogger(__name__)


class SetTimeout(msgspec.Struct):
    timeout: int


class Refresh(msgspec.Struct):
    duration: Annotated[int, Meta(ge=0, le=3600)] = 0


class Connect(msgspec.Struct, rename="camel"):
    timeout: _Seconds | None = None
    memory: bool | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(name="memoryMB", default=None)
    auto_pause: bool | None = None


class Pause(msgspec.Struct, rename="camel"):
    memory: bool | None = None
    require_healthy_guest: bool | None = None


class Fork(msgspec.Struct):
    count: Annotated[int, Meta(ge=1, le=MAX_FORKS)] = 1
    timeout: Annotated[int, Meta(ge=0, le=MAX_TIMEOUT_S)] = _OLD_TIMEOUT_S


class PausedRetention(msgspec.Struct, rename="camel"):
    paused_retention_seconds: Retention | None


async def create(call: Call) -> Response:
    try:
        body = call.body(NewSandbox)
        options = body.options(
            _TIMEOUT_S if call.request.scope["path"].startswith("/v2/") else _OLD_TIMEOUT_S
        )
    except (ApiError, EngineError) as error:
        # The reason is left out, as it may quote a secret. The engine logs all later failures.
        fields = {"fields": {"team": call.team}}
        _log.warning(
            "A create was refused for team %s: its request is invalid", call.team, extra=fields
        )
        _note_failure(call, "", error if isinstance(error, Unsupported) else _INVALID)
        raise

    async def make() -> SandboxRecord:
        try:
            return await call.engine.create(
                call.team,
                body.template,
                options,
                vcpus=body.cpu_count,
                memory_mib=body.memory_mb,
                by=call.by,
            )
        except TemplateMissing as error:
            call.note_gap("missing template", error.name)
            raise ApiError(404, missing_templates.explained(error)) from None

    key = call.request.headers.get("idempotency-key")
    try:
        record = await (make() if key is None else idempotency.once(call, key, body, make))
    except (ApiError, EngineError) as error:
        _note_failure(call, body.template, error)
        raise
    return JsonResponse(connection_view(call.services, record), 201)


async def describe(call: Call) -> Response:
    return JsonResponse(
        described_view(call.services, await call.engine.describe(call.team, call.sandbox_id))
    )


async def kill(call: Call) -> Response:
    await call.engine.kill(call.team, call.sandbox_id, call.by)
    return Response(status_code=204)


async def set_timeout(call: Call) -> Response:
    seconds = min(max(call.body(SetTimeout).timeout, 0), MAX_TIMEOUT_S)
    await call.engine.set_timeout(call.team, call.sandbox_id, seconds)
    return Response(status_code=204)


async def refresh(call: Call) -> Response:
    seconds = max(call.body(Refresh).duration, _OLD_TIMEOUT_S)
    await call.engine.set_timeout(call.team, call.sandbox_id, seconds, only_extend=True)
    return Response(status_code=204)


async def connect(call: Call) -> Response:
    record, resumed = await _connect(call, _TIMEOUT_S)
    return JsonResponse(connection_view(call.services, record), 201 if resumed else 200)


async def resume(call: Call) -> Response:
    record, resumed = await _connect(call, _OLD_TIMEOUT_S)
    if not resumed:
        raise ApiError(409, f"sandbox {record.id} is already running")
    return JsonResponse(connection_view(call.services, record), 201)


async def pause(call: Call) -> Response:
    body = call.body(Pause)
    try:
        await call.engine.pause(
            call.team,
            call.sandbox_id,
            memory=body.memory is not False,
            strict=bool(body.require_healthy_guest),
            by=call.by,
        )
    except SandboxPaused as error:  # The only 409 here: the SDK takes any for "already paused".
        raise ApiError(409, str(error)) from None
    return Response(status_code=204)


async def fork(call: Call) -> Response:
    body = call.body(Fork)
    try:
        children = await call.engine.fork(
            call.team, call.sandbox_id, body.count, body.timeout, call.by
        )
    except SandboxPaused as error:
        raise ApiError(409, f"{error} and cannot be forked; resume it first") from None
    for _, failure in children:
        if failure:
            _note_failure(call, FORK_OF + call.sandbox_id, failure.error())
    results = [
        {"error": as_api_error(failure.error()).body()}
        if failure
        else {"sandbox": record and connection_view(call.services, record)}
        for record, failure in children
    ]
    return JsonResponse(results, 201)


async def set_paused_retention(call: Call) -> Response:
    seconds = call.body(PausedRetention).paused_retention_seconds
    await call.engine.set_paused_retention(call.team, call.sandbox_id, seconds)
    return Response(status_code=204)


def _note_failure(call: Call, source: str, error: Exception | str) -> None:
    # A failed command's message quotes the user, and may quote a secret.
    why = "its template's commands fail" if isinstance(error, StepFailed) else str(error)
    if failed := call.services.failed_creates:
        failed.note(call.team, call.by, source, why)


async def _connect(call: Call, default_timeout_s: int) -> tuple[SandboxRecord, bool]:
    body = call.body(Connect)
    on_timeout = {None: None, True: OnTimeout.PAUSE, False: OnTimeout.KILL}[body.auto_pause]
    return await call.engine.connect(
        call.team,
        call.sandbox_id,
        min(default_timeout_s if body.timeout is None else body.timeout, MAX_TIMEOUT_S),
        reboot=body.memory is False,
        vcpus=body.cpu_count,
        memory_mib=body.memory_mb,
        on_timeout=on_timeout,
        by=call.by,
    )
