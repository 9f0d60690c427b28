"""Lists that cover one team, or for the operator all teams."""

import io

from starlette.responses import Response

from e2b_compat.control import usage
from e2b_compat.control.call import Call
from e2b_compat.control.paging import page
from e2b_compat.control.team_admin import team_view
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.errors import ApiError
from e2b_compat.tables import USAGE_COLUMNS, print_csv
from engine import OPERATOR, JobRecord


def teams_in_view(call: Call) -> list[str]:
    return [call.team] if call.team else sorted(call.services.teams.limits)


async def teams(call: Call) -> Response:
    views = {name: team_view(call, name) for name in teams_in_view(call)}
    vcpus = await call.engine.vcpus_in_use(list(views))
    for name, census in (await call.engine.census(list(views))).items():
        disk = await call.engine.disk_use(name)
        views[name] |= census._asdict()
        views[name] |= {"disk_mib": disk.saved + disk.running, "vcpus": vcpus[name]}
    return JsonResponse(list(views.values()))


async def builds(call: Call) -> Response:
    """Unlike a template's own list, this has the first builds that failed and left no template."""

    def view(job: JobRecord) -> dict[str, object]:
        return {
            "buildID": job.id,
            "templateID": job.template_id,
            "name": names.get(job.template_id),
            "status": job.status,
            "tags": job.tags,
            "createdAt": timestamp(job.created_at),
            "updatedAt": timestamp(job.updated_at),
            "error": job.error,
        }

    team = call.services.teams.require(call.team)
    names = {each.id: each.name for each in await call.engine.own_templates(team)}
    jobs = (await call.engine.build_history(team)).jobs
    return page(call.request, jobs, lambda job: (job.created_at, job.id), view)


async def usage_csv(call: Call) -> Response:
    if call.by != OPERATOR:
        raise ApiError(403, "only the operator can do this")
    rows = [each for each in await usage.report_rows(call) if call.team in ("", each["team"])]
    print_csv(USAGE_COLUMNS, rows, text := io.StringIO())
    headers = {"content-disposition": "attachment; filename=usage.csv"}
    return Response(text.getvalue(), 200, headers, "text/csv")


async def failed_creates(call: Call) -> Response:
    kept = call.services.failed_creates
    found = await kept.latest(call.team) if kept else []
    return JsonResponse([each._asdict() | {"time": timestamp(each.time)} for each in found])


async def gaps(call: Call) -> Response:
    return JsonResponse(
        [
            {"team": team, **gap._asdict(), "count": count}
            for team in teams_in_view(call)
            for gap, count in (await call.services.gaps.of_team(team)).items()
        ]
    )
