"""Keeps the teams' webhooks, and runs a courier for each that is enabled."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from e2b_compat.services.webhooks.courier import Courier
from e2b_compat.services.webhooks.store import Webhook, WebhookStore
from engine import EngineApi, EngineError, EventQuery, InvalidRequest, NotFound, Tasks

MAX_WEBHOOKS = 20  # Of one team.
_EXPIRY_INTERVAL_S = 600


def check_room(webhooks: int) -> None:
    if webhooks >= MAX_WEBHOOKS:
        raise InvalidRequest(f"a team can have at most {MAX_WEBHOOKS} webhooks")


def no_such_webhook(webhook_id: str) -> NotFound:
    return NotFound(f"webhook {webhook_id[:64]!r} not found")


class Webhooks:
    """A change is finished even if its caller is cancelled."""

    def __init__(self, engine: EngineApi, store: WebhookStore, tasks: Tasks, days: float) -> None:
        self._engine, self.store, self._tasks, self._retention_s = (
            engine,
            store,
            tasks,
            days * 86400,
        )
        self._webhooks: dict[str, Webhook] = {}
        self._couriers: dict[str, Courier] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    async def start(self) -> None:
        for webhook, position in await self.store.load():
            self._install(webhook, position)
        self._tasks.keep(self._expire_attempts)

    def of_team(self, team: str) -> list[Webhook]:
        return [each for each in self._webhooks.values() if each.team == team]

    def get(self, team: str, webhook_id: str) -> Webhook:
        webhook = self._webhooks.get(webhook_id.lower())
        if webhook is None or webhook.team != team:
            raise no_such_webhook(webhook_id)
        return webhook

    async def add(self, webhook: Webhook) -> None:
        async def work() -> None:
            async with self._changing:
                check_room(len(self.of_team(webhook.team)))
                await self.store.put(webhook, position)
                self._install(webhook, position)

        position = await self._newest_event(webhook.team)
        await self._tasks.complete(work())

    async def update(
        self, team: str, webhook_id: str, change: Callable[[Webhook], Webhook]
    ) -> Webhook:
        """Deliveries that are under way use the new URL and secret from their next attempt on."""

        async def work() -> Webhook:
            async with self._changing:
                old = self.get(team, webhook_id)
                new, courier = change(old), self._couriers[old.id]
                position = courier.position if old.enabled else newest
                await self.store.put(new, position)
                if old.enabled and new.enabled:
                    courier.webhook = self._webhooks[new.id] = new
                else:
                    await self._stop(old.id)
                    self._install(new, position)
                return new

        newest = await self._newest_event(team)
        return await self._tasks.complete(work())

    async def delete(self, team: str, webhook_id: str) -> None:
        async def work() -> None:
            async with self._changing:
                webhook = self.get(team, webhook_id)
                await self._stop(webhook.id)
                del self._webhooks[webhook.id]
                courier = self._couriers.pop(webhook.id)
                try:
                    await self.store.delete(webhook.id)
                except EngineError:
                    self._install(webhook, courier.position)
                    raise

        await self._tasks.complete(work())

    def _install(self, webhook: Webhook, position: int) -> None:
        self._webhooks[webhook.id] = webhook
        courier = self._couriers[webhook.id] = Courier(self._engine, self.store, webhook, position)
        if webhook.enabled:
            self._running[webhook.id] = self._tasks.keep(courier.run)

    async def _stop(self, webhook_id: str) -> None:
        if task := self._running.pop(webhook_id, None):
            task.cancel()
            await asyncio.wait([task])

    async def _newest_event(self, team: str) -> int:
        found = await self._engine.lifecycle_events(team, EventQuery(), 1)
        return found[0].number if found else 0

    async def _expire_attempts(self) -> None:
        while True:
            for webhook_id in list(self._webhooks):
                with contextlib.suppress(EngineError):
                    await self.store.forget_attempts(webhook_id, time.time() - self._retention_s)
            await asyncio.sleep(_EXPIRY_INTERVAL_S)
