"""Tracks where one connection is going, and whether the policy still allows it."""

import asyncio
import contextlib
import socket
import time
from typing import Literal

from engine.egress.gateway import sockets
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.resolver import LookupFailed
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Decision
from engine.egress.policy import Mode, Verdict
from engine.util.nonblocking import connect

_DIAL_TIMEOUT_S, _LAST_DIAL_TIMEOUT_S = 4, 15
_MAX_DIALS = 4


class Route:
    def __init__(self, tenant: Tenant, address: str, port: int) -> None:
        self.tenant, self.address, self.port = tenant, address, port
        self.name: str | None = None
        self.verdict: Verdict | None = None
        self._dialled: str | None = None

    def judge(self) -> Verdict:
        self.verdict = self.tenant.policy.judge(self.address, self.port, self.name)
        return self.verdict

    def revoked(self) -> bool:
        """Return whether the current policy would refuse the connection, or carry it otherwise."""
        if self.verdict is None or self.verdict.mode is Mode.DENY:
            return False
        policy = self.tenant.policy
        now = policy.judge(self.address, self.port, self.name)
        if now.mode is not self.verdict.mode or (now.resolve and not self.verdict.resolve):
            return True
        if self.name and self._dialled:
            return policy.vet(self._dialled, self.port, self.name).mode is Mode.DENY
        return False

    def audit(
        self, kind: Literal["connection", "request"], allowed: bool, reason: str, detail: str
    ) -> None:
        address = self._dialled or self.address
        self.tenant.audit(
            Decision(time.time(), kind, allowed, reason, self.name, address, self.port, detail)
        )

    async def dial(self) -> socket.socket:
        """Resolve once, vet each address, and connect to that very address."""
        assert self.verdict
        name = self.name if self.verdict.resolve else None
        candidates = await self._resolve(name) if name else [self.address]
        refusal, dials = Refused(502, "no_address", f"{name} has no IPv4 address"), 0
        for address in candidates:
            if (
                name
                and (vetted := self.tenant.policy.vet(address, self.port, name)).mode is Mode.DENY
            ):
                refusal = refusal if dials else Refused(403, vetted.reason, vetted.detail)
                continue
            self._dialled, dials = address if name else None, dials + 1
            last = dials == _MAX_DIALS or address == candidates[-1]
            try:
                return await _connect(
                    address, self.port, _LAST_DIAL_TIMEOUT_S if last else _DIAL_TIMEOUT_S
                )
            except OSError as error:
                refusal = Refused(502, "unreachable", error.strerror or "no answer")
            if last:
                break
        raise refusal

    async def _resolve(self, name: str) -> list[str]:
        try:
            return await self.tenant.addresses(name, self.tenant.policy.resolvers) or []
        except LookupFailed:
            raise Refused(502, "lookup_failed", f"no resolver answered for {name}") from None


async def _connect(address: str, port: int, timeout_s: float) -> socket.socket:
    sock = sockets.prepare(socket.socket())
    try:
        async with asyncio.timeout(timeout_s):
            await connect(sock, address, port)
    except BaseException:
        sock.close()
        raise
    return sock


async def dial_first(addresses: list[str], port: int) -> socket.socket:
    """Connect to the first of these addresses that answers. The caller has vetted them."""
    *earlier, last = addresses[:_MAX_DIALS]
    for address in earlier:
        with contextlib.suppress(OSError):
            return await _connect(address, port, _DIAL_TIMEOUT_S)
    return await _connect(last, port, _LAST_DIAL_TIMEOUT_S)
