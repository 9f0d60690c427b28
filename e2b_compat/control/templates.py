"""Routes that list, describe and delete templates."""

import msgspec
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.paging import Place, choose, page
from e2b_compat.control.template_views import TemplateViews, names_view
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError, Unsupported
from e2b_compat.http.requests import list_parameter
from engine import BUILT_IN, SHARED, JobRecord, JobStatus, Template


class UpdateTemplate(msgspec.Struct):
    public: bool | None = None


async def readiness(call: Call) -> Response:
    built_ins = call.services.engine.built_ins
    states = built_ins.readiness().items()
    return JsonResponse(
        [
            {"name": name, **each._asdict(), "pooled": built_ins.pooled(name)}
            for name, each in states
        ]
    )


async def list_built_in(call: Call) -> Response:
    engine = call.services.engine
    served = engine.built_ins.readiness()
    templates = [each for each in engine.catalog.templates(BUILT_IN) if each.name in served]
    templates += engine.catalog.templates(SHARED)
    return JsonResponse(list(map(_views(call).listed, templates)))


async def list_all(call: Call) -> Response:
    return JsonResponse(list(map(_views(call).listed, sorted(_built(call), key=_place))))


async def list_page(call: Call) -> Response:
    return page(call.request, _built(call), _place, _views(call).listed)


async def look_up(call: Call) -> Response:
    return JsonResponse(names_view(call.template()))


async def describe(call: Call) -> Response:
    return JsonResponse(_views(call).detailed(call.template()))


async def describe_with_builds(call: Call) -> Response:
    template, views = call.template(), _views(call)
    jobs, headers = choose(call.request, views.builds(template), _place)
    builds = [views.build(template, job) for job in jobs]
    return JsonResponse(views.listed(template) | {"builds": builds}, headers=headers)


async def list_builds(call: Call) -> Response:
    template, views = call.template(), _views(call)
    statuses = list_parameter(call.request, "statuses") or set(JobStatus)
    if not statuses <= set(JobStatus):
        raise ApiError(400, f"statuses must be among: {', '.join(JobStatus)}")
    jobs = [job for job in views.builds(template) if job.status in statuses]
    if tags := {tag.strip().lower() for tag in list_parameter(call.request, "tags")}:
        tagged = {build.id for tag, build in template.builds.items() if tag in tags}
        jobs = [job for job in jobs if job.id in tagged]
    return page(call.request, jobs, _place, lambda job: views.build(template, job))


async def update(call: Call) -> Response:
    template = call.template()
    if call.body(UpdateTemplate).public:
        raise Unsupported("Publishing a template without the operator")
    return JsonResponse(names_view(template))


async def delete(call: Call) -> Response:
    await call.services.engine.builds.delete_template(call.team, call.path_parameter("template"))
    return Response(status_code=204)


def _built(call: Call) -> list[Template]:
    """The team's templates, without those that are only snapshots."""
    return [
        template
        for template in call.services.engine.catalog.templates(call.team)
        if not (template.builds and all(each.source_sandbox for each in template.builds.values()))
    ]


def _views(call: Call) -> TemplateViews:
    return TemplateViews(call.services.engine, call.team)


def _place(item: Template | JobRecord) -> Place:
    return item.created_at, item.id
