"""Routes for the operator: teams, keys, shared templates and the disk. No team's key opens them."""

import contextlib
import time
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.listing import every_match
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.services.credentials import key_id
from engine import Limits, NotFound, SandboxQuery

_Limit = Annotated[int, Meta(ge=0, le=2**40)] | None


class TeamLimits(msgspec.Struct, forbid_unknown_fields=True):
    max_sandboxes: _Limit | UnsetType = UNSET
    max_disk_mib: _Limit | UnsetType = UNSET

    def over(self, old: Limits) -> Limits:
        return Limits(
            old.sandboxes if self.max_sandboxes is UNSET else self.max_sandboxes,
            old.disk_mib if self.max_disk_mib is UNSET else self.max_disk_mib,
        )


class NewTeam(TeamLimits, kw_only=True):
    name: str


class NewKey(msgspec.Struct, forbid_unknown_fields=True):
    team: str
    label: Annotated[str, Meta(max_length=100)] = ""


class Publication(msgspec.Struct, forbid_unknown_fields=True):
    team: str
    template: str


class Prune(msgspec.Struct, forbid_unknown_fields=True):
    paused_days: Annotated[float, Meta(ge=0)] | None = None


async def list_teams(call: Call) -> Response:
    return JsonResponse([_team_view(call, name) for name in sorted(call.services.teams.limits)])


async def create_team(call: Call) -> Response:
    body = call.body(NewTeam)
    await call.services.teams.create(body.name, body.over(Limits()))
    return JsonResponse(_team_view(call, body.name), 201)


async def set_limits(call: Call) -> Response:
    teams = call.services.teams
    name = teams.require(call.path_parameter("team"))
    await teams.set_limits(name, call.body(TeamLimits).over(teams.limits[name]))
    return JsonResponse(_team_view(call, name))


async def list_keys(call: Call) -> Response:
    return JsonResponse(
        [
            {"id": short, "team": team, "label": label, "created": timestamp(created_at)}
            for short, team, label, created_at in await call.services.credentials.describe_keys()
        ]
    )


async def create_key(call: Call) -> Response:
    body, services = call.body(NewKey), call.services
    key = await services.credentials.new_api_key(services.teams.require(body.team), body.label)
    return JsonResponse({"id": key_id(key), "team": body.team, "key": key}, 201)


async def revoke_key(call: Call) -> Response:
    async def work() -> None:
        await call.services.credentials.revoke(call.path_parameter("key"))
        await (
            call.services.publish()
        )  # This replaces the key that `env` prints, if it was that one.

    await call.services.tasks.complete(work())
    return Response(status_code=204)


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


def _team_view(call: Call, name: str) -> dict[str, object]:
    limits = call.services.teams.limits[name]
    return {"name": name, "max_sandboxes": limits.sandboxes, "max_disk_mib": limits.disk_mib}
