"""Templates and their builds as E2B's clients want to see them."""

import collections

from e2b_compat.control.views import ENVD_VERSION
from e2b_compat.http.bodies import timestamp
from e2b_compat.services.bundle import in_this_process
from engine import (
    BUILT_IN,
    DEFAULT_TAG,
    SHARED,
    Build,
    BuildHistory,
    EngineApi,
    JobRecord,
    JobStatus,
    Template,
)

View = dict[str, object]


def names_view(template: Template) -> View:
    aliases = [template.name] if template.name else []
    public = template.owner in (BUILT_IN, SHARED)
    return {
        "templateID": template.id,
        "public": public,
        "aliases": aliases,
        "names": [each if public else f"{template.owner}/{each}" for each in aliases],
    }


class TemplateViews:
    """Describes one team's templates. Without `history`, it reads that from a local engine."""

    def __init__(self, engine: EngineApi, team: str, history: BuildHistory | None = None) -> None:
        if history is None:
            local = in_this_process(engine)
            history = BuildHistory(local.builds.history(team), local.sandboxes.spawns)
        self._spawns = history.spawns
        self._jobs = collections.defaultdict[str, list[JobRecord]](list)
        for job in history.jobs:
            self._jobs[job.template_id].append(job)

    def builds(self, template: Template) -> list[JobRecord]:
        """Return the builds, oldest first, with snapshots and builds older than the history."""
        tags = collections.defaultdict[str, list[str]](list)
        for tag, build in template.builds.items():
            tags[build.id].append(tag)
        jobs = {
            each.id: _as_job(template, each, tags[each.id]) for each in template.builds.values()
        }
        jobs |= {job.id: job for job in self._jobs[template.id]}
        return sorted(jobs.values(), key=lambda job: job.created_at)

    def listed(self, template: Template) -> View:
        jobs = self.builds(template)
        ready = [job for job in jobs if job.status is JobStatus.READY]
        shown = _default(template, jobs) or next(reversed(ready or jobs), None)
        sizes = {"buildID": "", "cpuCount": 0, "memoryMB": 0, "diskSizeMB": 0}
        sizes |= self.build(template, shown) if shown else {}
        omitted = ("status", "tags", "finishedAt")
        kept = {key: value for key, value in sizes.items() if key not in omitted}
        return kept | {"envdVersion": ENVD_VERSION} | self._common(template, jobs)

    def detailed(self, template: Template) -> View:
        jobs = self.builds(template)
        default = _default(template, jobs)
        build = {"defaultBuild": self.build(template, default)} if default else {}
        return self._common(template, jobs) | build

    def build(self, template: Template, job: JobRecord) -> View:
        tagged = {tag: each for tag, each in template.builds.items() if each.id == job.id}
        optional = {
            "finishedAt": job.finished and timestamp(job.updated_at),
            "diskSizeMB": next((each.disk_mib for each in tagged.values()), None),
            "maxCpuCount": job.ceiling.vcpus,
            "maxMemoryMB": job.ceiling.memory_mib,
        }
        return {
            "buildID": job.id,
            "status": job.status,
            "createdAt": timestamp(job.created_at),
            "updatedAt": timestamp(job.updated_at),
            "cpuCount": job.shape.vcpus,
            "memoryMB": job.shape.memory_mib,
            "envdVersion": ENVD_VERSION,
            "tags": sorted(tagged),
            **{key: value for key, value in optional.items() if value},
        }

    def _common(self, template: Template, jobs: list[JobRecord]) -> View:
        latest = [job for job in jobs if DEFAULT_TAG in job.tags] or jobs
        spawns = None if template.owner in (BUILT_IN, SHARED) else self._spawns.get(template.id)
        changes = [template.created_at, *(job.updated_at for job in jobs)]
        return names_view(template) | {
            "createdAt": timestamp(template.created_at),
            "updatedAt": timestamp(max(changes)),
            "createdBy": None,
            "lastSpawnedAt": timestamp(spawns.last_at) if spawns and spawns.last_at else None,
            "spawnCount": spawns.number if spawns else 0,
            "buildCount": len(jobs),
            "buildStatus": latest[-1].status if latest else JobStatus.WAITING,
            "isDefault": template.owner == BUILT_IN,
        }


def _default(template: Template, jobs: list[JobRecord]) -> JobRecord | None:
    build = template.builds.get(DEFAULT_TAG)
    return next((job for job in jobs if build and job.id == build.id), None)


def _as_job(template: Template, build: Build, tags: list[str]) -> JobRecord:
    return JobRecord(
        id=build.id,
        owner=template.owner,
        template_id=template.id,
        tags=tags,
        shape=build.shape,
        ceiling=build.ceiling,
        min_free_disk_mib=0,
        status=JobStatus.READY,
        created_at=build.created_at,
        updated_at=build.created_at,
    )
