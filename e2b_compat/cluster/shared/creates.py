"""Idempotency keys that hold across fronts.

A front renews its claim on a key while it creates. A claim that runs out means that the front has
died, and that the outcome is unknown.
"""

import contextlib
import time
import uuid

from e2b_compat.cluster.shared.sql import PortableSql, delete_all, escaped
from e2b_compat.services.creates import KEPT_S, Creates, Earlier, Slot
from engine import EngineError
from engine.cluster import Postgres

_LEASE_S = 15
_CLAIM = """INSERT INTO api_creates VALUES ($1, $2, $3, $4, NULL, $5, now())
    ON CONFLICT (owner, key) DO UPDATE
    SET request_hash = $3, created_at = $4, sandbox = NULL, claim = $5, renewed_at = now()
    WHERE api_creates.created_at < $6 RETURNING true"""
# No front could renew while the database was down.
_EARLIER = """SELECT request_hash, sandbox, claim NOTNULL
        AND greatest(renewed_at, pg_postmaster_start_time()) > now() - $3 * interval '1s'
    FROM api_creates WHERE owner = $1 AND key = $2"""
_MINE = "WHERE owner = $1 AND key = $2 AND claim = $3"
_RELEASE = f"DELETE FROM api_creates {_MINE}"
_RECORD = f"UPDATE api_creates SET claim = NULL, sandbox = $4 {_MINE}"


class SharedCreates(Creates):
    """The end of a claim never fails. If the database is down, `settle` writes it later."""

    def __init__(self, database: Postgres) -> None:
        super().__init__(PortableSql(database))
        self._postgres = database
        self._claims: dict[Slot, uuid.UUID] = {}
        self._unsettled: dict[Slot, tuple[str, tuple[object, ...]]] = {}

    async def claim(self, slot: Slot, fingerprint: str) -> Earlier | None:
        await self._settle(slot)
        claim, now, place = uuid.uuid4(), time.time(), _place(slot)
        while True:
            try:
                if await self._postgres.value(
                    _CLAIM, *place, fingerprint, now, claim, now - KEPT_S
                ):
                    self._claims[slot] = claim
                    return None
            except EngineError:  # It may have been written all the same.
                self._unsettled[slot] = _RELEASE, (*place, claim)
                raise
            if row := await self._postgres.row(_EARLIER, *place, _LEASE_S):  # Or it is free again.
                return Earlier(*row)

    async def record(self, slot: Slot, sandbox: str) -> None:
        await self._end(slot, _RECORD, sandbox)

    async def release(self, slot: Slot) -> None:
        await self._end(slot, _RELEASE)

    async def abandon(self, slot: Slot) -> None:
        await self._end(slot, _RECORD, None)

    async def renew(self) -> None:
        sql = """UPDATE api_creates SET renewed_at = now() WHERE (owner, key, claim) IN (
            SELECT * FROM unnest($1::text[], $2::text[], $3::uuid[]))"""
        if rows := [(*_place(slot), claim) for slot, claim in self._claims.items()]:
            await self._postgres.value(sql, *zip(*rows, strict=True))

    async def settle(self) -> None:
        for slot in list(self._unsettled):
            await self._settle(slot)

    async def expire(self) -> None:
        await delete_all(self._postgres, "api_creates", "created_at < $1", time.time() - KEPT_S)

    async def _end(self, slot: Slot, sql: str, *values: object) -> None:
        self._unsettled[slot] = sql, (*_place(slot), self._claims.pop(slot), *values)
        with contextlib.suppress(EngineError):
            await self._settle(slot)

    async def _settle(self, slot: Slot) -> None:
        if statement := self._unsettled.get(slot):
            await self._postgres.value(statement[0], *statement[1])
            if self._unsettled.get(slot) is statement:
                del self._unsettled[slot]


def _place(slot: Slot) -> Slot:
    return slot[0], escaped(slot[1])
