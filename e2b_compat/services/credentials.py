"""API keys, which are stored only as hashes, and sandbox tokens, which are not stored at all."""

import contextlib
import hashlib
import hmac
import secrets
import time

from engine import Database, NotFound, Tasks

DEFAULT_TEAM = "default"
_ID_CHARS = 12


def same(presented: str, expected: str) -> bool:
    return hmac.compare_digest(presented.encode(), expected.encode())


class Credentials:
    """Checks keys and derives tokens. A change is finished even if its caller is cancelled."""

    def __init__(self, database: Database, token_key: bytes, tasks: Tasks | None = None) -> None:
        self._database, self._token_key, self._tasks = database, token_key, tasks or Tasks()
        self._teams: dict[str, str] = {}
        self.operator_key = "e2b_" + self._token("operator", "")
        self.metrics_key = self._token("metrics", "")

    async def load(self) -> None:
        self._teams = dict(await self._database.read("SELECT hash, owner FROM api_keys"))

    def team_of(self, api_key: str) -> str | None:
        """Return a key's team. The operator's key with a team's name added in hex also works."""
        length = len(self.operator_key)
        if len(api_key) > length and same(api_key[:length], self.operator_key):
            with contextlib.suppress(ValueError):
                return bytes.fromhex(api_key[length:]).decode()
        return self._teams.get(_hash(api_key))

    async def new_api_key(self, team: str, label: str) -> str:
        key = "e2b_" + secrets.token_hex(20)  # Some SDKs check for this shape.
        row = (_hash(key), team, time.time(), label)

        async def work() -> None:
            await self._database.write(("INSERT INTO api_keys VALUES (?, ?, ?, ?)", row))
            self._teams[_hash(key)] = team

        await self._tasks.complete(work())
        return key

    async def describe_keys(self) -> list[tuple[str, str, str, float]]:
        """Return each key's id, team, label and time of creation."""
        return await self._database.read(
            "SELECT substr(hash, 1, ?), owner, label, created_at FROM api_keys ORDER BY created_at",
            _ID_CHARS,
        )

    async def revoke(self, short: str) -> None:
        hashed = next((each for each in self._teams if each[:_ID_CHARS] == short), None)
        if hashed is None:
            raise NotFound("no key has that id; `e2b-compat keys list` shows them")

        async def work() -> None:
            await self._database.write(("DELETE FROM api_keys WHERE hash = ?", (hashed,)))
            self._teams.pop(hashed, None)

        await self._tasks.complete(work())

    def access_token(self, sandbox_id: str) -> str:
        return self._token("access", sandbox_id)

    def traffic_token(self, sandbox_id: str) -> str:
        return self._token("traffic", sandbox_id)

    def upload_signature(self, team: str, label: str, expires: str) -> str:
        return self._token("upload", repr((team, label, expires)))

    def _token(self, purpose: str, subject: str) -> str:
        return hmac.digest(self._token_key, f"{purpose}:{subject}".encode(), "sha256").hex()


def key_id(api_key: str) -> str:
    return _hash(api_key)[:_ID_CHARS]


def _hash(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()
