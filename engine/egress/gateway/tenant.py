"""The state of one sandbox that the gateway's DNS service and TCP flows share."""

import asyncio
import time
from collections.abc import Callable

from engine.egress.gateway import resolver
from engine.egress.gateway.limits import Bucket, NameBudget, Shares
from engine.egress.messages import Decision, Plan, Site
from engine.egress.policy import Policy

MAX_LOOKUPS = 32
MAX_WILDCARD_NAMES, _WILDCARD_WINDOW_S = 500, 600


class Tenant:
    def __init__(self, plan: Plan, site: Site, report: Callable[[Decision], bool]) -> None:
        self.adopt(plan, site)
        self._report, self._unreported = report, 0
        self._reports = Bucket(100, 1000)
        self.handshakes = Bucket(50, 200)
        self.shares = Shares()
        self.lookups = asyncio.Semaphore(MAX_LOOKUPS)
        self._wildcard_names = NameBudget(MAX_WILDCARD_NAMES, _WILDCARD_WINDOW_S)

    def adopt(self, plan: Plan, site: Site) -> None:
        self.plan, self.policy = plan, Policy(plan.egress, site)

    def within_budget(self, name: str) -> bool:
        grant = self.policy.grant(name) or ""
        return not grant.startswith("*.") or self._wildcard_names.admit(name)

    async def addresses(self, name: str, resolvers: list[str]) -> list[str] | None:
        if name in self.policy.site.mirrors:
            return self.policy.site.mirrors[name]
        async with self.lookups:
            return await resolver.addresses(name, resolvers)

    async def addresses_if_any(self, name: str, resolvers: list[str]) -> list[str]:
        if name in self.policy.site.mirrors:
            return self.policy.site.mirrors[name]
        async with self.lookups:
            return await resolver.addresses_if_any(name, resolvers)

    def audit(self, decision: Decision) -> None:
        """Report a decision to the server. Decisions over the rate limit are only counted."""
        if self._reports.take() and self._report(decision):
            return
        if not self._unreported:
            asyncio.get_running_loop().call_later(1, self._report_dropped)
        self._unreported += 1

    def _report_dropped(self) -> None:
        detail = f"{self._unreported} decisions came too fast to record"
        if self._report(Decision(time.time(), "dropped", False, "audit_limit", detail=detail)):
            self._unreported = 0
        else:
            asyncio.get_running_loop().call_later(1, self._report_dropped)
