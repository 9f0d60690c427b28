"""Runs the couriers whose leases this front holds. Each webhook has one, on some front."""

import asyncio
import uuid

from e2b_compat.cluster.shared.webhook_store import decode_webhook
from e2b_compat.services.webhooks.courier import Courier
from e2b_compat.services.webhooks.store import Attempt, Webhook, WebhookStore
from engine import EngineApi, EventRecord, Tasks, Unavailable
from engine.cluster import Postgres

_LEASE_S = 5
_TAKEN_AT_ONCE = 100  # So that fronts share what a stopped one leaves.
_TAKE = """UPDATE api_webhooks SET courier = gen_random_uuid(), renewed_at = now()
    WHERE id = ANY(ARRAY(SELECT id FROM api_webhooks
        WHERE enabled AND (courier ISNULL OR renewed_at < now() - $1 * interval '1s')
        LIMIT $2 FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING courier, record, position"""
_REPORT = """UPDATE api_webhooks SET renewed_at = now(), position = greatest(position, reached),
        courier = CASE WHEN $4 THEN courier END
    FROM unnest($1::text[], $2::uuid[], $3::bigint[]) AS held (webhook, lease, reached)
    WHERE id = webhook AND courier = lease RETURNING lease"""


class _LeasedCourier(Courier):
    """Reads its webhook before each step, since another front may have changed or taken it."""

    def __init__(
        self,
        engine: EngineApi,
        store: WebhookStore,
        webhook: Webhook,
        position: int,
        database: Postgres,
        lease: uuid.UUID,
    ) -> None:
        super().__init__(engine, store, webhook, position)
        self._database, self._lease = database, lease

    async def _next_events(self) -> list[EventRecord]:
        events = await super()._next_events()
        await self._confirm()
        return events

    async def _attempt(self, record: EventRecord, body: bytes) -> Attempt:
        await self._confirm()
        return await super()._attempt(record, body)

    async def _confirm(self) -> None:
        sql = "SELECT record FROM api_webhooks WHERE id = $1 AND courier = $2"
        if (text := await self._database.value(sql, self.webhook.id, self._lease)) is None:
            raise Unavailable("this courier has lost its lease")  # It waits until it is stopped.
        self.webhook = decode_webhook(text)


class Couriers:
    def __init__(
        self, database: Postgres, engine: EngineApi, store: WebhookStore, tasks: Tasks
    ) -> None:
        self._database, self._engine, self._store, self._tasks = database, engine, store, tasks
        self._held: dict[uuid.UUID, tuple[Courier, asyncio.Task[None]]] = {}

    async def tend(self) -> None:
        """Renew this front's leases, stop the couriers that lost theirs, and take free ones."""
        for lease in set(self._held) - await self._report(keep=True):
            self._held.pop(lease)[1].cancel()
        for lease, text, position in await self._database.rows(_TAKE, _LEASE_S, _TAKEN_AT_ONCE):
            courier = _LeasedCourier(
                self._engine, self._store, decode_webhook(text), position, self._database, lease
            )
            self._held[lease] = courier, self._tasks.keep(courier.run)

    async def hand_over(self) -> None:
        """Free the leases, once the couriers have stopped."""
        await self._report(keep=False)

    async def _report(self, *, keep: bool) -> set[uuid.UUID]:
        """Save the couriers' positions, and return the leases that were still theirs."""
        rows = [(each.webhook.id, lease, each.position) for lease, (each, _) in self._held.items()]
        if not rows:
            return set()
        kept = await self._database.rows(_REPORT, *zip(*rows, strict=True), keep)
        return {lease for (lease,) in kept}
