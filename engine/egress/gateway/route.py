"""Tracks where one connection is going, and whether the policy still allows it."""

import asyncio
import socket
import time
import weakref
from typing import Literal

from engine.egress.gateway import dialling
from engine.egress.gateway.dialling import DIAL_TIMEOUT_S, LAST_DIAL_TIMEOUT_S, MAX_DIALS
from engine.egress.gateway.dialling import dial_first as dial_first
from engine.egress.gateway.requests import Refused
from engine.egress.gateway.resolver import LookupFailed
from engine.egress.gateway.tenant import Tenant
from engine.egress.messages import Decision
from engine.egress.policy import Mode, Verdict


class Route:
    def __init__(self, tenant: Tenant, address: str, port: int) -> None:
        self.tenant, self.address, self.port = tenant, address, port
        self.name: str | None = None
        self.verdict: Verdict | None = None
        self._dialled: str | None = None
        # The streams of HTTP/2 may need several addresses. Each is held by its socket or dialler.
        self._in_use = weakref.WeakKeyDictionary[object, str]()
        self._passed_name = False
        self._proxy = tenant.policy.egress.proxy

    @property
    def has_proxy(self) -> bool:
        return bool(self._proxy or self.tenant.policy.upstream)

    def judge(self) -> Verdict:
        self.verdict = self.tenant.policy.judge(self.address, self.port, self.name)
        self._proxy = self.tenant.policy.egress.proxy
        return self.verdict

    def revoked(self) -> bool:
        """Return whether the current policy would refuse the connection, or carry it otherwise."""
        if self.verdict is None or self.verdict.mode is Mode.DENY:
            return False
        policy = self.tenant.policy
        now = policy.judge(self.address, self.port, self.name)
        if now.mode is not self.verdict.mode or (now.resolve and not self.verdict.resolve):
            return True
        if policy.egress.proxy != self._proxy:
            return True
        if self.name and self._passed_name and not policy.passes_name(self.name, self.port):
            return True
        vetted = (policy.vet(each, self.port, self.name or "") for each in self._in_use.values())
        return any(each.mode is Mode.DENY for each in vetted)

    def audit(
        self, kind: Literal["connection", "request"], allowed: bool, reason: str, detail: str
    ) -> None:
        address = self._dialled or self.address
        self.tenant.audit(
            Decision(time.time(), kind, allowed, reason, self.name, address, self.port, detail)
        )

    async def dial(self) -> socket.socket:
        """Resolve once, vet each address, and connect to that very address.

        Only where `Policy.passes_name` says so is a proxy asked for the name instead.
        """
        assert self.verdict
        name = self.name if self.verdict.resolve else None
        if name and await self._may_pass(name):
            self._passed_name = True
            return await self._connect(name, name, LAST_DIAL_TIMEOUT_S)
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
            if name:
                self._in_use[asyncio.current_task()] = address
            last = dials == MAX_DIALS or address == candidates[-1]
            try:
                sock = await self._connect(
                    address, name, LAST_DIAL_TIMEOUT_S if last else DIAL_TIMEOUT_S
                )
                if name:
                    self._in_use[sock] = address
                return sock
            except Refused as failure:
                if failure.reason != "unreachable":  # A proxy would fail the next address too.
                    raise
                refusal = failure
            if last:
                break
        raise refusal

    async def _may_pass(self, name: str) -> bool:
        """Whether to ask a proxy for the name. Raise if it has an address that is refused."""
        policy = self.tenant.policy
        if not policy.passes_name(name, self.port):
            return False
        # A resolver that the caller chose could hide an internal name from this check.
        resolvers = policy.resolvers if self._proxy else policy.site.resolvers
        found = await self.tenant.addresses_if_any(name, resolvers)
        policy = self.tenant.policy
        for address in found:  # The proxy may choose any of them.
            if (vetted := policy.vet(address, self.port, name)).mode is Mode.DENY:
                raise Refused(403, vetted.reason, vetted.detail)
        upstream = None if self._proxy else policy.upstream
        direct = upstream and any(upstream.skips_address(each, self.port) for each in found)
        return not direct and policy.passes_name(name, self.port)

    async def _connect(self, host: str, name: str | None, timeout_s: float) -> socket.socket:
        policy, proxy = self.tenant.policy, self._proxy
        if (proxy and proxy.tls) or (policy.upstream and policy.upstream.proxy.tls):
            await self.tenant.handshakes.wait()
        if proxy:
            lookups = self.tenant.lookups
            return await dialling.dial_by_socks(policy, proxy, lookups, host, self.port, timeout_s)
        try:
            return await dialling.dial(policy.upstream, host, self.port, timeout_s, name)
        except OSError as error:
            raise Refused(502, "unreachable", error.strerror or "no answer") from None

    async def _resolve(self, name: str) -> list[str]:
        policy = self.tenant.policy
        # With a resolver of the caller's, an exception's name would lead anywhere past the proxy.
        excepted = policy.upstream and policy.upstream.skips_name(name, self.port)
        resolvers = policy.site.resolvers if excepted else policy.resolvers
        try:
            return await self.tenant.addresses(name, resolvers) or []
        except LookupFailed:
            raise Refused(502, "lookup_failed", f"no resolver answered for {name}") from None
