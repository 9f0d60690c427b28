"""Sign-ins to the console, and the operator's one-time links. Only hashes of tokens are stored."""

import hashlib
import secrets
import time

from e2b_compat.services.sql import Sql
from engine import OPERATOR

LIFETIME_S = 24 * 3600
LINK_LIFETIME_S = 10 * 60
MOST_PER_KEY = 100
_LINK = ""  # Stands for the key of a link that is still unused.


def console_url(domain: str) -> str:
    return f"https://console.{domain.lower().removesuffix(':443')}"


class SignIns:
    def __init__(self, database: Sql) -> None:
        self._database = database

    async def begin(self, key_id: str) -> str:
        """Return the token of a new sign-in. A key that has too many loses its oldest."""
        return await self._add(key_id, LIFETIME_S)

    async def new_link(self) -> str:
        return await self._add(_LINK, LINK_LIFETIME_S)

    async def use_link(self, link: str) -> str | None:
        """Turn a link into the operator's sign-in. Of several callers, only one gets its token."""
        token, now = secrets.token_urlsafe(), time.time()
        sql = """UPDATE sign_ins SET hash = ?, key_id = ?, expires_at = ?
            WHERE hash = ? AND key_id = ? AND expires_at > ?"""
        values = _hash(token), OPERATOR, now + LIFETIME_S, _hash(link), _LINK, now
        await self._database.write((sql, values))
        return token if await self.key_id(token) else None

    async def key_id(self, token: str) -> str | None:
        """Return who signed in with this token. Their key may have been revoked since."""
        sql = "SELECT key_id FROM sign_ins WHERE hash = ? AND key_id <> ? AND expires_at > ?"
        rows = await self._database.read(sql, _hash(token), _LINK, time.time())
        return rows[0][0] if rows else None

    async def end(self, token: str) -> None:
        await self._database.write(("DELETE FROM sign_ins WHERE hash = ?", (_hash(token),)))

    async def _add(self, key_id: str, lifetime_s: float) -> str:
        token, now = secrets.token_urlsafe(), time.time()
        trim = f"""DELETE FROM sign_ins WHERE key_id = ? AND hash NOT IN (SELECT hash FROM sign_ins
            WHERE key_id = ? ORDER BY expires_at DESC LIMIT {MOST_PER_KEY})"""
        await self._database.write(
            ("DELETE FROM sign_ins WHERE expires_at < ?", (now,)),
            ("INSERT INTO sign_ins VALUES (?, ?, ?)", (_hash(token), key_id, now + lifetime_s)),
            (trim, (key_id, key_id)),
        )
        return token


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
