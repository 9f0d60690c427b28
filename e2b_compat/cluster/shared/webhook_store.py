"""Webhooks and their attempts, in PostgreSQL."""

from collections.abc import Callable

import msgspec

from e2b_compat.cluster.shared.sql import PortableSql
from e2b_compat.services.webhooks.service import check_room, no_such_webhook
from e2b_compat.services.webhooks.store import (
    KEPT_ATTEMPTS,
    Attempt,
    AttemptQuery,
    Bucket,
    Webhook,
    WebhookStore,
)
from engine import NotFound, as_json
from engine.cluster import Postgres

_TAKE_TURN = "SELECT FROM api_version FOR UPDATE"
decode_webhook = msgspec.json.Decoder(Webhook).decode


class SharedWebhookStore(WebhookStore):
    def __init__(self, database: Postgres, token_key: bytes) -> None:
        super().__init__(PortableSql(database), token_key)
        self._postgres = database

    async def load(self) -> list[tuple[Webhook, int]]:
        rows = await self._postgres.rows("SELECT record, position FROM api_webhooks ORDER BY place")
        return [(decode_webhook(text), position) for text, position in rows]

    async def put(self, webhook: Webhook, position: int) -> None:
        """Add a webhook, if its team has room."""
        count = "SELECT count(*) FROM api_webhooks WHERE team = $1"
        add = """INSERT INTO api_webhooks SELECT $1, name, $3, $4, $5 FROM teams WHERE name = $2
            RETURNING true"""
        row = webhook.id, webhook.team, as_json(webhook), webhook.enabled, position
        async with self._postgres.transaction() as connection:
            await connection.execute(_TAKE_TURN)
            check_room(await connection.fetchval(count, webhook.team))
            if not await connection.fetchval(add, *row):
                raise NotFound(f"there is no team {webhook.team!r}")

    async def change(
        self, webhook_id: str, change: Callable[[Webhook], Webhook], newest: int
    ) -> Webhook:
        """One that was disabled loses its courier, and goes on after the event `newest`."""
        find = "SELECT record FROM api_webhooks WHERE id = $1"
        update = """UPDATE api_webhooks SET record = $2, enabled = $3,
            position = CASE WHEN enabled THEN position ELSE $4 END,
            courier = CASE WHEN enabled AND $3 THEN courier END WHERE id = $1"""
        async with self._postgres.transaction() as connection:
            await connection.execute(_TAKE_TURN)
            if (text := await connection.fetchval(find, webhook_id)) is None:
                raise no_such_webhook(webhook_id)
            new = change(decode_webhook(text))
            await connection.execute(update, webhook_id, as_json(new), new.enabled, newest)
        return new

    async def delete(self, webhook_id: str) -> None:
        await self._postgres.value("DELETE FROM api_webhooks WHERE id = $1", webhook_id)

    async def add_attempt(self, webhook_id: str, attempt: Attempt, position: int) -> None:
        # The position only rises, since a courier that has been replaced may still report.
        sql = """WITH counted AS (
                UPDATE api_webhooks
                SET last_attempt = last_attempt + 1, position = greatest(position, $2)
                WHERE id = $1 RETURNING last_attempt),
            trimmed AS (DELETE FROM api_attempts
                WHERE webhook = $1 AND number <= (SELECT last_attempt - $3 FROM counted))
            INSERT INTO api_attempts SELECT $1, last_attempt, $4, $5, $6, $7, $8, $9 FROM counted"""
        await self._postgres.value(
            sql,
            *(webhook_id, position, KEPT_ATTEMPTS, attempt.event_number, attempt.kind),
            *(not attempt.error_class, attempt.time, attempt.duration_ms, as_json(attempt)),
        )

    async def forget_attempts(self, webhook_id: str, before: float) -> None:
        sql = "DELETE FROM api_attempts WHERE webhook = $1 AND time < $2"
        await self._postgres.value(sql, webhook_id, before)

    async def progress(self, webhook_id: str, position: int) -> dict[int, tuple[int, bool]]:
        sql = """SELECT event_number, count(*), bool_or(succeeded) FROM api_attempts
            WHERE webhook = $1 AND event_number > $2 GROUP BY 1"""
        rows = await self._postgres.rows(sql, webhook_id, position)
        return {number: (count, succeeded) for number, count, succeeded in rows}

    async def attempts(self, webhook_id: str, query: AttemptQuery, events: int) -> list[Attempt]:
        order, beyond = ("ASC", ">") if query.ascending else ("DESC", "<")
        matching = f"""webhook = $1 AND time >= $2 AND time < $3
            AND (cardinality($4::text[]) = 0 OR kind = ANY($4)) AND succeeded = ANY($5)
            AND ($6::bigint ISNULL OR event_number {beyond} $6)"""
        rows = await self._postgres.rows(
            f"""SELECT record FROM api_attempts WHERE {matching} AND event_number IN (
                SELECT DISTINCT event_number FROM api_attempts WHERE {matching}
                ORDER BY 1 {order} LIMIT $7) ORDER BY event_number {order}, number DESC""",
            *(webhook_id, query.start, query.end, list(query.kinds), list(query.outcomes)),
            *(query.after_event, events),
        )
        return [msgspec.json.decode(text, type=Attempt) for (text,) in rows]

    async def buckets(self, webhook_id: str, start: float, end: float, step_s: int) -> list[Bucket]:
        sql = """SELECT floor(time / $1::int)::bigint * $1, count(*),
            count(*) FILTER (WHERE NOT succeeded),
            min(duration_ms), sum(duration_ms), max(duration_ms) FROM api_attempts
            WHERE webhook = $2 AND time >= $3 AND time < $4 GROUP BY 1 ORDER BY 1"""
        rows = await self._postgres.rows(sql, step_s, webhook_id, start, end)
        return [Bucket(*row) for row in rows]
