"""Lets a client repeat a create without making a second sandbox."""

import hashlib
import time
from collections.abc import Awaitable, Callable

import msgspec

from e2b_compat.control.call import Call
from e2b_compat.http.errors import ApiError
from engine import Egress, EngineError, Environment, SandboxRecord

KEPT_S = 24 * 3600
MAX_KEY_CHARS = 255
_WHERE = "WHERE owner = ? AND key = ?"
_in_progress: dict[tuple[str, str], str] = {}


async def once(
    call: Call, key: str, request: object, create: Callable[[], Awaitable[SandboxRecord]]
) -> SandboxRecord:
    if not 0 < len(key) <= MAX_KEY_CHARS:
        raise ApiError(400, f"Idempotency-Key must have 1 to {MAX_KEY_CHARS} characters")
    fingerprint = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()
    slot = (call.team, key)

    async def work() -> SandboxRecord | ApiError:
        if slot in _in_progress:
            if _in_progress[slot] != fingerprint:
                return _mismatch()
            return ApiError(
                409, "a create with this key is in progress", error_code="idempotency_in_progress"
            )
        _in_progress[slot] = fingerprint
        try:
            return await _replay_or_create(call, slot, fingerprint, create)
        except ApiError as refusal:
            return refusal  # Raised, it would be logged as a task's unexpected failure.
        finally:
            del _in_progress[slot]

    # It goes on if the client leaves, since the client can ask again for the outcome.
    result = await call.services.tasks.complete(work())
    if isinstance(result, ApiError):
        raise result
    return result


async def _replay_or_create(
    call: Call,
    slot: tuple[str, str],
    fingerprint: str,
    create: Callable[[], Awaitable[SandboxRecord]],
) -> SandboxRecord:
    database, now = call.services.database, time.time()
    query = f"SELECT request_hash, sandbox FROM idempotent_creates {_WHERE} AND created_at >= ?"
    for earlier, saved in await database.read(query, *slot, now - KEPT_S):
        if earlier != fingerprint:
            raise _mismatch()
        if saved is None:
            message = (
                "the server stopped during the create with this key; list sandboxes to find it"
            )
            raise ApiError(422, message, error_code="idempotency_outcome_unknown")
        return msgspec.json.decode(saved, type=SandboxRecord)
    await database.write(
        ("DELETE FROM idempotent_creates WHERE created_at < ?", (now - KEPT_S,)),
        ("INSERT INTO idempotent_creates VALUES (?, ?, ?, ?, NULL)", (*slot, fingerprint, now)),
    )
    try:
        record = await create()
    except (EngineError, ApiError):
        await database.write((f"DELETE FROM idempotent_creates {_WHERE}", slot))
        raise
    # The reply needs no variables or header rules, and they should not outlive the sandbox.
    options = msgspec.structs.replace(record.options, egress=Egress())
    bare = msgspec.structs.replace(record, environment=Environment(), options=options)
    saved = msgspec.json.encode(bare).decode()
    await database.write((f"UPDATE idempotent_creates SET sandbox = ? {_WHERE}", (saved, *slot)))
    return record


def _mismatch() -> ApiError:
    message = "this idempotency key was used with a different request"
    return ApiError(409, message, error_code="idempotency_request_mismatch")
