"""The operator's routes for teams and their keys."""

import time
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import flag_parameter, parse_time
from e2b_compat.services.credentials import DEFAULT_TEAM, key_id
from e2b_compat.services.teams import team_id
from e2b_compat.timestamps import timestamp_or_none
from engine import InvalidRequest, Limits

_Limit = Annotated[int, Meta(ge=0, le=2**40)] | None
_LIMITS = ("sandboxes", "disk_mib", "memory_mib", "vcpus", "timeout_s")


class TeamLimits(msgspec.Struct, forbid_unknown_fields=True):
    max_sandboxes: _Limit | UnsetType = UNSET
    max_disk_mib: _Limit | UnsetType = UNSET
    max_memory_mib: _Limit | UnsetType = UNSET
    max_vcpus: _Limit | UnsetType = UNSET
    max_timeout_s: Annotated[int, Meta(ge=1, le=2**40)] | UnsetType | None = UNSET
    suspended: bool | UnsetType = UNSET

    def over(self, old: Limits) -> Limits:
        given = {name: getattr(self, f"max_{name}") for name in _LIMITS}
        given["suspended"] = self.suspended
        return old._replace(**{name: value for name, value in given.items() if value is not UNSET})


class NewTeam(TeamLimits, kw_only=True):
    name: str


class NewKey(msgspec.Struct, forbid_unknown_fields=True):
    team: str
    label: Annotated[str, Meta(max_length=100)] = ""
    expires: str | None = None


async def list_teams(call: Call) -> Response:
    return JsonResponse([team_view(call, name) for name in sorted(call.services.teams.limits)])


async def create_team(call: Call) -> Response:
    body = call.body(NewTeam)
    await call.services.teams.create(body.name, body.over(Limits()))
    return JsonResponse(team_view(call, body.name), 201)


async def set_limits(call: Call) -> Response:
    teams, name = call.services.teams, call.services.teams.require(call.path_parameter("team"))
    body = call.body(TeamLimits)

    async def work() -> dict[str, object]:
        async with teams.locked(name):
            await teams.set_limits(name, body.over(teams.limits[teams.require(name)]))
            if body.suspended:
                await call.engine.halt(name)
            return team_view(call, name)

    return JsonResponse(await call.services.tasks.complete(work()))


async def delete_team(call: Call) -> Response:
    """If this is cut short, the team stays suspended, and deleting it again finishes the job."""
    services, teams = call.services, call.services.teams
    name = teams.require(call.path_parameter("team"))
    if name == DEFAULT_TEAM:
        raise ApiError(400, f"the team {name!r} cannot be deleted, since `env` prints its key")
    if not flag_parameter(call.request, "force") and (things := await _things_of(call, name)):
        raise ApiError(409, f"the team {name!r} has {things}; --force deletes them with it")

    async def work() -> None:
        async with teams.locked(name):
            await teams.set_limits(name, teams.limits[teams.require(name)]._replace(suspended=True))
            if webhooks := services.webhooks:
                for webhook in webhooks.of_team(name):
                    await webhooks.delete(name, webhook.id)
            await call.engine.erase(name)
            for key in services.credentials.all_keys():
                if key.team == name:
                    await services.credentials.revoke(key.id)
            services.gaps.by_team.pop(name, None)
            if failed := services.failed_creates:
                await failed.forget(name)
            await teams.delete(name)

    await services.tasks.complete(work())
    return Response(status_code=204)


async def list_keys(call: Call) -> Response:
    return JsonResponse(
        [
            {
                "id": key.id,
                "team": key.team,
                "label": key.label,
                "created": timestamp(key.created_at),
                "expires": timestamp_or_none(key.expires_at),
                "last_used": timestamp_or_none(key.used_at),
            }
            for key in await call.services.credentials.keys_with_last_use()
        ]
    )


async def create_key(call: Call) -> Response:
    body, teams = call.body(NewKey), call.services.teams
    expires_at = None if body.expires is None else parse_time(body.expires, "expires")
    if expires_at is not None and not time.time() < expires_at < 2**37:
        raise InvalidRequest("a key's expiry must be in the future, and before the year 6000")
    async with teams.locked(teams.require(body.team)):  # It may be on its way to deletion.
        team = teams.require(body.team)
        key = await call.services.credentials.new_api_key(team, body.label, expires_at)
    return JsonResponse({"id": key_id(key), "team": team, "key": key}, 201)


async def revoke_key(call: Call) -> Response:
    async def work() -> None:
        await call.services.credentials.revoke(call.path_parameter("key"))
        await call.services.publish()  # This replaces the key that `env` prints, if it was that.

    await call.services.tasks.complete(work())
    return Response(status_code=204)


async def _things_of(call: Call, team: str) -> str:
    engine = call.engine
    census = (await engine.census([team]))[team]
    found = {
        "sandboxes": census.running + census.paused,
        "templates": await engine.own_templates(team),
        "snapshots": await engine.snapshots(team, "", "", None, 1),
        "secrets": await engine.secrets(team),
    }
    return ", ".join(name for name, some in found.items() if some)


def team_view(call: Call, name: str) -> dict[str, object]:
    teams = call.services.teams
    limits = teams.limits[teams.require(name)]
    maxima = {f"max_{each}": getattr(limits, each) for each in _LIMITS}
    return {"name": name, **maxima, "suspended": limits.suspended, "id": team_id(name)}
