"""Delivers the events of one webhook. Each webhook has a courier, so none waits for another.

The history is the queue. A courier stores only the position up to which all is done, and after a
crash it goes on from there.
"""

import asyncio
import base64
import contextlib
import hashlib
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from e2b_compat.services.event_views import delivered_view
from e2b_compat.services.webhooks.store import Attempt, Webhook, WebhookStore
from engine import EngineApi, EngineError, EventRecord, PostResult

ATTEMPTS, RETRY_S = 4, 10
_AT_ONCE = 8
# Events that are being sent or wait for a retry. Later ones stay in the history meanwhile.
_MOST_UNFINISHED, _MOST_UNFINISHED_BYTES = 256, 2**20
_LOGGED_BODY_BYTES = 2048
_ERROR_CLASSES = {
    "dns": "dns_error",
    "refused": "request_error",
    "timeout": "timeout",
    "transport": "transport_error",
}
_T = TypeVar("_T")


def signature(secret: bytes, body: bytes) -> str:
    """Sign as E2B does, which is not with an HMAC."""
    return base64.b64encode(hashlib.sha256(secret + body).digest()).decode().rstrip("=")


class Courier:
    def __init__(
        self, engine: EngineApi, store: WebhookStore, webhook: Webhook, position: int
    ) -> None:
        self._engine, self._store, self.webhook = engine, store, webhook
        self._read_up_to = position
        self._unfinished: dict[int, int] = {}  # The size of each, by its number, in order.
        self._finished = asyncio.Event()
        self._sending = asyncio.Semaphore(_AT_ONCE)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    @property
    def position(self) -> int:
        return next(iter(self._unfinished), self._read_up_to + 1) - 1

    async def run(self) -> None:
        self._read_up_to, self._unfinished = self.position, {}
        progress = await _insist(lambda: self._store.progress(self.webhook.id, self.position))
        async with asyncio.TaskGroup() as deliveries:
            while True:
                for record in await _insist(self._next_events):
                    tried, succeeded = progress.pop(record.number, (0, False))
                    if (
                        record.event.kind in self.webhook.kinds
                        and tried < ATTEMPTS
                        and not succeeded
                    ):
                        body = msgspec.json.encode(delivered_view(record))
                        await self._await_room()
                        self._unfinished[record.number] = len(body)
                        deliveries.create_task(self._deliver(record, body, ATTEMPTS - tried))
                    self._read_up_to = record.number

    async def _next_events(self) -> list[EventRecord]:
        return await self._engine.next_lifecycle_events(self.webhook.team, self._read_up_to)

    async def _await_room(self) -> None:
        sizes = self._unfinished.values()
        while len(sizes) >= _MOST_UNFINISHED or sum(sizes) >= _MOST_UNFINISHED_BYTES:
            self._finished.clear()
            await self._finished.wait()

    async def _deliver(self, record: EventRecord, body: bytes, attempts: int) -> None:
        for left in reversed(range(attempts)):
            # A sandbox's events arrive in order, unless one has to be retried.
            async with self._turns.setdefault(record.sandbox.id, asyncio.Lock()), self._sending:
                attempt = await _insist(lambda: self._attempt(record, body))
            if done := not (attempt.error_class and left):
                del self._unfinished[record.number]
                self._finished.set()
            with contextlib.suppress(EngineError):  # At worst, the event is delivered again.
                await self._store.add_attempt(self.webhook.id, attempt, self.position)
            if done:
                return
            await asyncio.sleep(RETRY_S)

    async def _attempt(self, record: EventRecord, body: bytes) -> Attempt:
        webhook, attempt_id = self.webhook, str(uuid.uuid4())
        headers = {
            "content-type": "application/json",
            "user-agent": "e2b-compat",
            "e2b-webhook-id": webhook.id,
            "e2b-delivery-id": attempt_id,
            "e2b-signature-version": "v1",
        }
        began_at, began = time.time(), time.monotonic()
        if (secret := self._store.secret_of(webhook)) is None:
            result = PostResult(message="the secret cannot be decrypted; set it again")
            error_class: str | None = "signature_error"
        else:
            signed = headers | {"e2b-signature": signature(secret, body)}
            result = await self._engine.post(webhook.team, webhook.url, signed, body)
            refusal = None if 200 <= (result.status or 0) < 300 else "http_error"
            error_class = _ERROR_CLASSES[result.failure] if result.failure else refusal
        return Attempt(
            id=attempt_id,
            event_id=record.id,
            event_number=record.number,
            kind=record.event.kind,
            sandbox_id=record.sandbox.id,
            time=began_at,
            duration_ms=round((time.monotonic() - began) * 1000),
            url=webhook.url,
            request_headers=headers | {"e2b-signature": "[REDACTED]"},
            request_body=body[:_LOGGED_BODY_BYTES].decode(errors="replace"),
            status=result.status,
            response_headers=result.headers,
            response_body=result.body.decode(errors="replace"),
            error_class=error_class,
            error=result.message,
        )


async def _insist(work: Callable[[], Awaitable[_T]]) -> _T:
    """Repeat `work` while the server itself is at fault, which must not use up an attempt."""
    while True:
        with contextlib.suppress(EngineError):
            return await work()
        await asyncio.sleep(1)
