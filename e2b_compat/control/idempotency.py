"""Lets a client repeat a create without making a second sandbox."""

import hashlib
from collections.abc import Awaitable, Callable

import msgspec

from e2b_compat.control.call import Call
from e2b_compat.http.errors import ApiError
from e2b_compat.services.creates import KEPT_S as KEPT_S
from e2b_compat.services.creates import Creates, Earlier, Slot
from engine import Egress, EngineError, Environment, OutcomeUnknown, SandboxRecord

MAX_KEY_CHARS = 255


async def once(
    call: Call, key: str, request: object, create: Callable[[], Awaitable[SandboxRecord]]
) -> SandboxRecord:
    if not 0 < len(key) <= MAX_KEY_CHARS:
        raise ApiError(400, f"Idempotency-Key must have 1 to {MAX_KEY_CHARS} characters")
    fingerprint = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()
    creates, slot = call.services.creates, (call.team, key)

    async def work() -> SandboxRecord | ApiError:
        try:
            if slot in creates.in_progress:
                return _replay(Earlier(creates.in_progress[slot], None, True), fingerprint)
            creates.in_progress[slot] = fingerprint
            try:
                return await _replay_or_create(creates, slot, fingerprint, create)
            finally:
                del creates.in_progress[slot]
        except ApiError as refusal:
            return refusal  # Raised, it would be logged as a task's unexpected failure.

    # It goes on if the client leaves, since the client can ask again for the outcome.
    result = await call.services.tasks.complete(work())
    if isinstance(result, ApiError):
        raise result
    return result


async def _replay_or_create(
    creates: Creates, slot: Slot, fingerprint: str, create: Callable[[], Awaitable[SandboxRecord]]
) -> SandboxRecord:
    if earlier := await creates.claim(slot, fingerprint):
        return _replay(earlier, fingerprint)
    try:
        record = await create()
    except BaseException as error:
        if isinstance(error, EngineError | ApiError) and not isinstance(error, OutcomeUnknown):
            await creates.release(slot)
        else:
            await creates.abandon(slot)
        raise
    # The reply needs no variables or header rules, and they should not outlive the sandbox.
    options = msgspec.structs.replace(record.options, egress=Egress())
    bare = msgspec.structs.replace(record, environment=Environment(), options=options)
    await creates.record(slot, msgspec.json.encode(bare).decode())
    return record


def _replay(earlier: Earlier, fingerprint: str) -> SandboxRecord:
    if earlier.fingerprint != fingerprint:
        message = "this idempotency key was used with a different request"
        raise ApiError(409, message, error_code="idempotency_request_mismatch")
    if earlier.sandbox is not None:
        return msgspec.json.decode(earlier.sandbox, type=SandboxRecord)
    if earlier.in_progress:
        message = "a create with this key is in progress"
        raise ApiError(409, message, error_code="idempotency_in_progress")
    message = "the server stopped during the create with this key; list sandboxes to find it"
    raise ApiError(422, message, error_code="idempotency_outcome_unknown")
