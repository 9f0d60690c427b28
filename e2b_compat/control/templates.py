"""Routes that list, describe and delete templates."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import Place, choose, page
from e2b_compat.control.template_views import TemplateViews, names_view
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError, Unsupported
from e2b_compat.http.requests import list_parameter
from engine import JobRecord, JobStatus, Template


class UpdateTemplate(msgspec.Struct):
    public: bool | None = None


async def readiness(call: Call) -> Response:
    return JsonResponse([each._asdict() for each in await call.engine.built_in_statuses()])


async def list_built_in(call: Call) -> Response:
    templates = await call.engine.public_templates()
    return JsonResponse(list(map((await _views(call)).listed, templates)))


async def list_all(call: Call) -> Response:
    templates = sorted(await call.engine.own_templates(call.team), key=_place)
    return JsonResponse(list(map((await _views(call)).listed, templates)))


async def list_page(call: Call) -> Response:
    templates = await call.engine.own_templates(call.team)
    return page(call.request, templates, _place, (await _views(call)).listed)


async def look_up(call: Call) -> Response:
    return JsonResponse(names_view(await call.load_template()))


async def describe(call: Call) -> Response:
    template, views = await call.load_template(), await _views(call)
    return JsonResponse(views.detailed(template))


async def describe_with_builds(call: Call) -> Response:
    template, views = await call.load_template(), await _views(call)
    jobs, headers = choose(call.request, views.builds(template), _place)
    builds = [views.build(template, job) for job in jobs]
    return JsonResponse(views.listed(template) | {"builds": builds}, headers=headers)


async def list_builds(call: Call) -> Response:
    template, views = await call.load_template(), await _views(call)
    statuses = list_parameter(call.request, "statuses") or set(JobStatus)
    if not statuses <= set(JobStatus):
        raise ApiError(400, f"statuses must be among: {', '.join(JobStatus)}")
    jobs = [job for job in views.builds(template) if job.status in statuses]
    if tags := {tag.strip().lower() for tag in list_parameter(call.request, "tags")}:
        tagged = {build.id for tag, build in template.builds.items() if tag in tags}
        jobs = [job for job in jobs if job.id in tagged]
    return page(call.request, jobs, _place, lambda job: views.build(template, job))


async def update(call: Call) -> Response:
    template = await call.load_template()
    if call.body(UpdateTemplate).public:
        raise Unsupported("Publishing a template without the operator")
    return JsonResponse(names_view(template))


async def delete(call: Call) -> Response:
    await call.engine.delete_template(call.team, call.path_parameter("template"))
    return Response(status_code=204)


async def _views(call: Call) -> TemplateViews:
    return TemplateViews(call.engine, call.team, await call.engine.build_history(call.team))


def _place(item: Template | JobRecord) -> Place:
    return item.created_at, item.id
