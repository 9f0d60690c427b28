"""The file `webhooks.db`: each webhook, how far it has got, and its recent attempts."""

import hmac
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from e2b_compat.services.sql import Sql
from engine import Database, EventKind, Sealer, as_json

KEPT_ATTEMPTS = 10_000  # Of each webhook.
MIGRATIONS = (
    """
    -- Every event up to the number `position` has been dealt with.
    CREATE TABLE webhooks (id TEXT PRIMARY KEY, record TEXT NOT NULL, position INTEGER NOT NULL);
    CREATE TABLE attempts (
        webhook TEXT, number INTEGER, event_number INTEGER NOT NULL, kind TEXT NOT NULL,
        succeeded INTEGER NOT NULL, time REAL NOT NULL, duration_ms INTEGER NOT NULL,
        record TEXT NOT NULL, PRIMARY KEY (webhook, number));
    CREATE INDEX attempts_by_event ON attempts (webhook, event_number, kind, succeeded, time);
    CREATE INDEX attempts_by_age ON attempts (webhook, time, succeeded, duration_ms)
    """,
)


class Webhook(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    team: str
    name: str
    url: str
    kinds: tuple[EventKind, ...]
    enabled: bool
    created_at: float
    sealed_secret: bytes  # A nonce, then AES-GCM's output.


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    event_id: str
    event_number: int
    kind: EventKind
    sandbox_id: str
    time: float
    duration_ms: int
    url: str
    request_headers: dict[str, str]
    request_body: str
    status: int | None
    response_headers: dict[str, str]
    response_body: str
    error_class: str | None  # None if it succeeded.
    error: str


class AttemptQuery(NamedTuple):
    start: float
    end: float
    kinds: Collection[str]  # All, if it is empty.
    outcomes: Collection[bool]
    ascending: bool
    after_event: int | None


class Bucket(NamedTuple):
    time: int
    total: int
    failed: int
    least_ms: int
    summed_ms: int
    most_ms: int


class WebhookStore:
    def __init__(self, database: Sql, token_key: bytes) -> None:
        self._database, self.close = database, database.close
        self._sealer = Sealer(hmac.digest(token_key, b"the secrets of webhooks", "sha256"))

    @classmethod
    async def open(cls, path: Path, token_key: bytes) -> "WebhookStore":
        return cls(await Database.open(path, MIGRATIONS, verify=False), token_key)

    def seal(self, secret: str) -> bytes:
        return self._sealer.seal(secret.encode())

    def secret_of(self, webhook: Webhook) -> bytes | None:
        """Return None if the key has been replaced since the secret was set."""
        return self._sealer.unseal(webhook.sealed_secret)

    async def load(self) -> list[tuple[Webhook, int]]:
        rows = await self._database.read("SELECT record, position FROM webhooks ORDER BY rowid")
        return [(msgspec.json.decode(text, type=Webhook), position) for text, position in rows]

    async def put(self, webhook: Webhook, position: int) -> None:
        sql = """INSERT INTO webhooks VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET record = ?2, position = ?3"""
        await self._database.write((sql, (webhook.id, as_json(webhook), position)))

    async def delete(self, webhook_id: str) -> None:
        await self._database.write(
            ("DELETE FROM attempts WHERE webhook = ?", (webhook_id,)),
            ("DELETE FROM webhooks WHERE id = ?", (webhook_id,)),
        )

    async def add_attempt(self, webhook_id: str, attempt: Attempt, position: int) -> None:
        last = "(SELECT ifnull(max(number), 0) FROM attempts WHERE webhook = ?1)"
        row = attempt.event_number, attempt.kind, not attempt.error_class, attempt.time
        await self._database.write(
            (
                f"INSERT INTO attempts VALUES (?1, {last} + 1, ?, ?, ?, ?, ?, ?)",
                (webhook_id, *row, attempt.duration_ms, as_json(attempt)),
            ),
            (
                f"DELETE FROM attempts WHERE webhook = ?1 AND number <= {last} - ?",
                (webhook_id, KEPT_ATTEMPTS),
            ),
            ("UPDATE webhooks SET position = ? WHERE id = ?", (position, webhook_id)),
        )

    async def forget_attempts(self, webhook_id: str, before: float) -> None:
        sql = "DELETE FROM attempts WHERE webhook = ? AND time < ?"
        await self._database.write((sql, (webhook_id, before)))

    async def progress(self, webhook_id: str, position: int) -> dict[int, tuple[int, bool]]:
        """For each event after `position`, return how often it was tried, and if with success."""
        sql = """SELECT event_number, count(*), max(succeeded) FROM attempts
            WHERE webhook = ? AND event_number > ? GROUP BY 1"""
        rows = await self._database.read(sql, webhook_id, position)
        return {number: (count, bool(succeeded)) for number, count, succeeded in rows}

    async def attempts(self, webhook_id: str, query: AttemptQuery, events: int) -> list[Attempt]:
        """Return the matching attempts of this many events, by event and then newest first."""
        order, beyond = ("ASC", ">") if query.ascending else ("DESC", "<")
        matching = f"""webhook = ?1 AND +time >= ?2 AND +time < ?3
            AND (?4 = '[]' OR kind IN (SELECT value FROM json_each(?4)))
            AND succeeded IN (SELECT value FROM json_each(?5))
            AND (?6 ISNULL OR event_number {beyond} ?6)"""
        rows = await self._database.read(
            f"""SELECT record FROM attempts WHERE {matching} AND event_number IN (
                SELECT DISTINCT event_number FROM attempts WHERE {matching}
                ORDER BY 1 {order} LIMIT ?7) ORDER BY event_number {order}, number DESC""",
            *(webhook_id, query.start, query.end, as_json(query.kinds), as_json(query.outcomes)),
            *(query.after_event, events),
        )
        return [msgspec.json.decode(text, type=Attempt) for (text,) in rows]

    async def buckets(self, webhook_id: str, start: float, end: float, step_s: int) -> list[Bucket]:
        sql = """SELECT CAST(time / ?1 AS INTEGER) * ?1, count(*), sum(NOT succeeded),
            min(duration_ms), sum(duration_ms), max(duration_ms) FROM attempts
            WHERE webhook = ? AND time >= ? AND time < ? GROUP BY 1 ORDER BY 1"""
        rows = await self._database.read(sql, step_s, webhook_id, start, end)
        return [Bucket(*row) for row in rows]
