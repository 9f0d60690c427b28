"""API keys, which are stored only as hashes, and sandbox tokens, which are not stored at all."""

import hashlib
import hmac
import secrets
import time

from engine import Database

DEFAULT_TEAM = "default"


def same(presented: str, expected: str) -> bool:
    return hmac.compare_digest(presented.encode(), expected.encode())


class Credentials:
    def __init__(self, database: Database, token_key: bytes) -> None:
        self._database, self._token_key = database, token_key
        self._teams: dict[str, str] = {}

    async def load(self) -> None:
        self._teams = dict(await self._database.read("SELECT hash, owner FROM api_keys"))

    def team_of(self, api_key: str) -> str | None:
        return self._teams.get(_hash(api_key))

    async def new_api_key(self, team: str) -> str:
        key = "e2b_" + secrets.token_hex(20)  # Some SDKs check for this shape.
        row = (_hash(key), team, time.time())
        await self._database.write(("INSERT INTO api_keys VALUES (?, ?, ?)", row))
        self._teams[_hash(key)] = team
        return key

    def access_token(self, sandbox_id: str) -> str:
        return self._token("access", sandbox_id)

    def traffic_token(self, sandbox_id: str) -> str:
        return self._token("traffic", sandbox_id)

    def upload_signature(self, team: str, label: str, expires: str) -> str:
        return self._token("upload", repr((team, label, expires)))

    def _token(self, purpose: str, subject: str) -> str:
        return hmac.digest(self._token_key, f"{purpose}:{subject}".encode(), "sha256").hex()


def _hash(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()
