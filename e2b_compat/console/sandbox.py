"""One sandbox, whether it runs, is paused or has ended."""

import contextlib

from starlette.responses import Response

from e2b_compat.console.overviews import teams_in_view
from e2b_compat.control.call import Call
from e2b_compat.control.history import summary_view
from e2b_compat.control.network import render
from e2b_compat.control.views import described_view
from e2b_compat.http.bodies import JsonResponse
from engine import NotFound, SandboxHistory


async def find(call: Call, sandbox_id: str) -> tuple[str, SandboxHistory]:
    """Return a sandbox's team and history, from among the teams that the caller looks at."""
    problem = ""
    for team in teams_in_view(call):
        try:
            return team, await call.engine.history(team, sandbox_id)
        except NotFound as error:
            problem = max(problem, str(error), key=len)  # Only its own team is told of a loss.
    raise NotFound(problem)


async def view(call: Call, team: str, history: SandboxHistory) -> dict[str, object]:
    found = summary_view(history) | {"team": team}
    if found["state"] != "ended":
        with contextlib.suppress(NotFound):  # It has ended just now.
            details = await call.engine.describe(team, history.sandbox.id)
            found |= described_view(call.services, details)
            del found["envdAccessToken"]  # It would outlive the sign-in.
            found.pop("network", None)
    return found


async def describe(call: Call) -> Response:
    return JsonResponse(await view(call, *await find(call, call.sandbox_id)))


async def policy(call: Call) -> Response:
    """Return the body that would set the present policy.

    A description of the sandbox leaves out some rules, which an edit of it would then delete.
    """
    egress = (await call.engine.describe(call.team, call.sandbox_id)).status.record.options.egress
    proxy = egress.proxy
    rules = {
        host: [{"transform": {"headers": {it.header: it.trigger or render(it) for it in rule}}}]
        for host, rule in egress.rules.items()
    }
    return JsonResponse(
        {
            "allow_internet_access": egress.allow_internet,
            "allowOut": egress.allow,
            "denyOut": egress.deny_networks,
            "dnsServers": egress.dns_servers,
            "rules": rules,
            **({"egressProxy": {"address": proxy.address, "keep": True}} if proxy else {}),
        }
    )
