"""Secrets: encrypted at rest, and decrypted only for the gateway."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from engine.errors import AlreadyExists, InvalidRequest, NotFound
from engine.records import Egress, EgressProxy, Secret, SecretReference, new_id
from engine.store.tables import Table
from engine.util.sealing import Sealer
from engine.util.tasks import Tasks

MAX_VALUE_BYTES = 16 * 1024
MAX_SECRETS = 1000
RANDOM_HANDLE_PREFIX = "v2."
_ID_PREFIX = "sec_"
_SEAL_BYTES = 28  # What sealing adds.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


class Vault:
    """Stores secrets. After each change it awaits `changed`, which tells the gateway."""

    def __init__(
        self,
        table: Table[Secret],
        key: bytes,
        tasks: Tasks,
        changed: Callable[[str], Awaitable[None]],
    ) -> None:
        self._table, self._sealer, self._tasks, self._changed = table, Sealer(key), tasks, changed
        self._lock = asyncio.Lock()

    def owned_by(self, owner: str) -> list[Secret]:
        return self._table.owned_by(owner)

    def get(self, owner: str, id_or_name: str) -> Secret:
        for secret in self.owned_by(owner):
            if id_or_name.lower() in (secret.id, secret.name):
                return secret
        raise NotFound(f"secret {id_or_name[:128]!r} not found")

    async def create(
        self, owner: str, name: str, value: str, metadata: dict[str, str], *, random_handle: bool
    ) -> Secret:
        if not _NAME.fullmatch(name) or name.lower().startswith(_ID_PREFIX):
            raise InvalidRequest(
                f"a secret's name has 1 to 128 letters, digits, dashes and underscores, "
                f"and does not begin with {_ID_PREFIX}"
            )

        async def change() -> Secret:
            existing = self.owned_by(owner)
            if any(secret.name == name.lower() for secret in existing):
                raise AlreadyExists(f"a secret named {name.lower()!r} exists already")
            if len(existing) >= MAX_SECRETS:
                raise InvalidRequest(f"a team may have {MAX_SECRETS} secrets at most")
            secret_id, now = new_id(_ID_PREFIX), time.time()
            secret = Secret(
                id=secret_id,
                owner=owner,
                name=name.lower(),
                handle=RANDOM_HANDLE_PREFIX + os.urandom(16).hex()
                if random_handle
                else name.lower(),
                version=1,
                metadata=metadata,
                created_at=now,
                updated_at=now,
                ciphertext=self._encrypt(secret_id, value),
            )
            await self._table.put(secret)
            return secret

        return await self._apply(owner, change)

    async def update(
        self, owner: str, id_or_name: str, value: str, metadata: dict[str, str] | None
    ) -> Secret:
        async def change() -> Secret:
            old = self.get(owner, id_or_name)
            secret = replace(old, version=old.version + 1, ciphertext=self._encrypt(old.id, value))
            secret = replace(
                secret,
                updated_at=time.time(),
                metadata=old.metadata if metadata is None else metadata,
            )
            await self._table.put(secret)
            return secret

        return await self._apply(owner, change)

    async def delete(self, owner: str, id_or_name: str) -> None:
        async def change() -> Secret:
            secret = self.get(owner, id_or_name)
            await self._table.delete(secret.id)
            return secret

        await self._apply(owner, change)

    def values_for(self, owner: str, egress: Egress) -> dict[str, bytes]:
        """Decrypt the secrets that a policy uses, and return them by handle.

        A secret that is missing or cannot be decrypted is left out, so requests that need it fail.
        """
        parts = (part for rule in egress.rules.values() for each in rule for part in each.parts)
        wanted = {part.handle for part in parts if isinstance(part, SecretReference)}
        values = {}
        for secret in self.owned_by(owner) if wanted else ():
            if secret.handle in wanted and (
                value := self._sealer.unseal(secret.ciphertext, secret.id)
            ):
                values[secret.handle] = value
        return values

    def sealed(self, owner: str, egress: Egress) -> Egress:
        """Return a policy as it is stored, with its proxy's password encrypted."""
        proxy = self.unsealed(owner, egress).proxy
        if proxy and proxy.sealed_password:
            raise InvalidRequest("the egress proxy's password cannot be decrypted; give it again")
        if not (proxy and proxy.password):
            return egress
        sealed = self._sealer.seal(proxy.password.encode(), _proxy_label(owner, proxy))
        return replace(egress, proxy=replace(proxy, password="", sealed_password=sealed))

    def unsealed(self, owner: str, egress: Egress) -> Egress:
        """Undo `sealed`. A password that cannot be decrypted stays sealed, so connections fail."""
        proxy = egress.proxy
        if not (proxy and len(proxy.sealed_password) > _SEAL_BYTES):
            return egress
        password = self._sealer.unseal(proxy.sealed_password, _proxy_label(owner, proxy))
        if password is None:
            return egress
        return replace(
            egress, proxy=replace(proxy, password=password.decode(), sealed_password=b"")
        )

    async def _apply(self, owner: str, change: Callable[[], Awaitable[Secret]]) -> Secret:
        async def work() -> Secret:
            async with self._lock:
                secret = await self._table.change(change)
            await self._changed(owner)
            return secret

        return await self._tasks.complete(work())

    def _encrypt(self, secret_id: str, value: str) -> bytes:
        if not 0 < len(value.encode()) <= MAX_VALUE_BYTES:
            raise InvalidRequest(f"a secret's value has 1 to {MAX_VALUE_BYTES} bytes")
        return self._sealer.seal(value.encode(), secret_id)


def _proxy_label(owner: str, proxy: EgressProxy) -> str:
    return f"{owner} at {proxy.address}"
