"""API keys that hold on every front, and the one that all their client files have."""

import asyncio
from collections.abc import Awaitable, Callable

from e2b_compat.cluster.shared.locks import Locks
from e2b_compat.cluster.shared.mirror import Mirror
from e2b_compat.cluster.shared.schema import PUBLISHED_KEY
from e2b_compat.services.credentials import DEFAULT_TEAM, PUBLISHED_LABEL, Credentials, Key
from e2b_compat.services.sql import Sql, Statement
from engine import Tasks
from engine.cluster import Keyring


class SharedCredentials(Credentials):
    _SAVE_USE = "UPDATE api_keys SET used_at = greatest(used_at, ?) WHERE hash = ?"

    def __init__(self, database: Sql, token_key: bytes, tasks: Tasks, mirror: Mirror) -> None:
        super().__init__(database, token_key, tasks)
        self._mirror = mirror

    async def keys_with_last_use(self) -> list[Key]:
        return list((await self._read_keys()).values())

    async def _read_keys(self) -> dict[str, Key]:
        keys = await super()._read_keys()
        for hashed, here in self._keys.items():  # This front's last use may not be saved yet.
            if (key := keys.get(hashed)) and (here.used_at or 0) > (key.used_at or 0):
                keys[hashed] = key._replace(used_at=here.used_at)
        return keys

    async def _change(self, statement: Statement, hashed: str, key: Key | None) -> None:
        await self._database.write(statement)
        await self._mirror.refresh()


class PublishedKey:
    """`write` puts an API key and the operator's key into this front's client file."""

    def __init__(
        self,
        keyring: Keyring,
        credentials: Credentials,
        mirror: Mirror,
        locks: Locks,
        write: Callable[[str, str], Awaitable[None]],
    ) -> None:
        self._keyring, self._credentials, self._mirror = keyring, credentials, mirror
        self._locks, self._write = locks, write
        self._written, self._writing = "", asyncio.Lock()

    async def follow(self) -> None:
        """Replace the key in the file if it is revoked. The first front to notice makes one."""
        async with self._writing:
            if not self._credentials.team_of(self._written):
                key = await self._valid_key()
                await self._write(key, self._credentials.operator_key)
                self._written = key

    async def _valid_key(self) -> str:
        async with self._locks.holding(PUBLISHED_KEY):
            key = (await self._keyring.get(PUBLISHED_KEY, bytes)).decode()
            await self._mirror.refresh()
            if not self._credentials.team_of(key):
                key = await self._credentials.new_api_key(DEFAULT_TEAM, PUBLISHED_LABEL)
                await self._keyring.put(PUBLISHED_KEY, key.encode())
            return key
