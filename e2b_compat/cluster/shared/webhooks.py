"""Webhooks that any front may change. `Couriers` delivers their events."""

from collections.abc import Callable

from e2b_compat.cluster.shared.webhook_store import SharedWebhookStore
from e2b_compat.services.webhooks.service import Webhooks
from e2b_compat.services.webhooks.store import Webhook


class SharedWebhooks(Webhooks):
    """A change is one transaction. It shows in `get` and `of_team` after the next refresh."""

    store: SharedWebhookStore

    async def start(self) -> None:
        self._tasks.keep(self._expire_attempts)

    async def load(self) -> None:
        self._webhooks = {webhook.id: webhook for webhook, _ in await self.store.load()}

    async def add(self, webhook: Webhook) -> None:
        await self.store.put(webhook, await self._newest_event(webhook.team))

    async def update(
        self, team: str, webhook_id: str, change: Callable[[Webhook], Webhook]
    ) -> Webhook:
        webhook = self.get(team, webhook_id)
        return await self.store.change(webhook.id, change, await self._newest_event(team))

    async def delete(self, team: str, webhook_id: str) -> None:
        await self.store.delete(self.get(team, webhook_id).id)
