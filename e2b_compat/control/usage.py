"""Routes for how much teams have run: E2B's team metrics, and the operator's report."""

import time
import typing

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import choice_parameter, int_parameter, time_parameter
from e2b_compat.services.teams import team_id
from engine import Activity, Period

_HOUR_S, _DAY_S = 3600, 86400
_LAST_TIME = 2**37
# The step for each length of range, as at E2B. Longer ranges get a multiple of the last.
_STEPS_S = {_HOUR_S: 5, 6 * _HOUR_S: 30, 12 * _HOUR_S: 60, _DAY_S: 120, 7 * _DAY_S: 300}
_LONG_STEP_S, _MOST_STEPS = 900, 4000


async def team_metrics(call: Call) -> Response:
    steps, step_s = await _activity(call)
    views = (
        _when(each.time)
        | {"concurrentSandboxes": each.most_running, "sandboxStartRate": each.starts / step_s}
        for each in steps
    )
    return JsonResponse(list(views))


async def team_maximum(call: Call) -> Response:
    if "metric" not in call.request.query_params:
        raise ApiError(400, "the parameter metric is missing")
    metric = choice_parameter(call.request, "metric", "concurrent_sandboxes", "sandbox_start_rate")
    steps, step_s = await _activity(call)
    values = {
        each.time: each.most_running if metric == "concurrent_sandboxes" else each.starts / step_s
        for each in steps
    }
    moment = max(values, key=values.__getitem__, default=int(time.time()))
    return JsonResponse(_when(moment) | {"value": values.get(moment, 0)})


async def report(call: Call) -> Response:
    return JsonResponse(await report_rows(call))


async def report_rows(call: Call) -> list[dict[str, object]]:
    request = call.request
    since, until = (
        _whole_hour(name, time_parameter(request, name, default))
        for name, default in (("since", 0), ("until", _LAST_TIME // _HOUR_S * _HOUR_S))
    )
    if since >= until:
        raise ApiError(400, "since must be before until")
    period = typing.cast(Period, choice_parameter(request, "by", "month", "day", "hour", "all"))
    return [
        {
            "period": name,
            "team": team,
            "sandbox_hours": round(use.sandbox_s / _HOUR_S, 6),
            "vcpu_hours": round(use.vcpu_s / _HOUR_S, 6),
            "memory_gib_hours": round(use.mib_s / 1024 / _HOUR_S, 6),
        }
        for name, team, use in await call.engine.usage(since, until, period)
    ]


async def _activity(call: Call) -> tuple[list[Activity], int]:
    if call.path_parameter("team").lower() not in (call.team, team_id(call.team)):
        raise ApiError(404, f"this key's team is {call.team!r}, with the id {team_id(call.team)}")
    now = int(time.time())
    start = int_parameter(call.request, "start", now - 7 * _DAY_S)
    end = int_parameter(call.request, "end", max(now, start))
    if start > end:
        raise ApiError(400, "start must not be after end")
    start, end = max(start, now - int(call.services.history.days * _DAY_S)), min(end, now)
    if start > end:
        return [], 1
    long_step_s = _LONG_STEP_S * (1 + (end - start) // (_LONG_STEP_S * _MOST_STEPS))
    step_s = next((s for length, s in _STEPS_S.items() if end - start < length), long_step_s)
    start -= start % step_s
    return await call.engine.activity(call.team, start, (end - start) // step_s + 1, step_s), step_s


def _when(moment: int) -> dict[str, object]:
    return {"timestamp": timestamp(moment), "timestampUnix": moment}


def _whole_hour(name: str, moment: float) -> int:
    if moment % _HOUR_S:
        raise ApiError(400, f"{name} must be a whole hour of UTC, since usage is kept by the hour")
    return min(max(int(moment), 0), _LAST_TIME)
