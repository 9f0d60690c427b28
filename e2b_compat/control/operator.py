"""The operator's routes for shared templates, the disk and the console's link."""

import contextlib
import time
from typing import Annotated

import msgspec
from msgspec import Meta
from starlette.responses import Response

from e2b_compat._moved import names_from
from e2b_compat.control.call import Call
from e2b_compat.control.listing import every_match
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.services.sign_ins import console_url
from engine import NotFound, SandboxQuery

__getattr__ = names_from(
    "e2b_compat.control.team_admin",
    *("TeamLimits", "NewTeam", "NewKey", "list_teams", "create_team", "set_limits"),
    *("list_keys", "create_key", "revoke_key"),
)


class Publication(msgspec.Struct, forbid_unknown_fields=True):
    team: str
    template: str


class Prune(msgspec.Struct, forbid_unknown_fields=True):
    paused_days: Annotated[float, Meta(ge=0)] | None = None


async def publish(call: Call) -> Response:
    body, services = call.body(Publication), call.services
    template = await call.engine.publish(
        services.teams.require(body.team), body.template, call.path_parameter("name")
    )
    return JsonResponse({"name": template.name, "id": template.id, "tags": sorted(template.builds)})


async def unpublish(call: Call) -> Response:
    await call.engine.unpublish(call.path_parameter("name"))
    return Response(status_code=204)


async def metrics_key(call: Call) -> Response:
    return JsonResponse({"key": call.services.credentials.metrics_key})


async def console_link(call: Call) -> Response:
    assert call.services.sign_ins, "the program that serves these routes has no console"
    # Browsers send no fragment, so the token reaches no log, and a preview does not use it up.
    token = await call.services.sign_ins.new_link()
    return JsonResponse({"url": f"{console_url(call.services.domain)}/sign-in#{token}"}, 201)


async def no_nodes(_call: Call) -> Response:
    raise NotFound("this server is one machine, and has no nodes; see docs/cluster.md")


async def disk(call: Call) -> Response:
    teams = []
    for name, limits in sorted(call.services.teams.limits.items()):
        use = (await call.engine.disk_use(name))._asdict()
        sizes = {f"{kind}_mib": size for kind, size in use.items()}
        teams.append({"team": name, **sizes, "limit_mib": limits.disk_mib})
    return JsonResponse({"free_mib": await call.engine.free_mib(), "teams": teams})


async def prune(call: Call) -> Response:
    days, engine = call.body(Prune).paused_days, call.services.engine
    deleted = []
    if days is not None:
        cutoff = time.time() - days * 86400
        for team in list(call.services.teams.limits):
            async for each in every_match(engine, team, SandboxQuery(paused=True)):
                with contextlib.suppress(NotFound):  # It has been killed meanwhile.
                    old = (each.record.paused_at or 0) <= cutoff
                    if old and await engine.kill_if_paused(team, each.record.id, cutoff):
                        deleted.append(each.record.id)
    freed_mib = await engine.clear_build_cache() // 2**20
    return JsonResponse({"build_cache_mib": freed_mib, "sandboxes": deleted})
