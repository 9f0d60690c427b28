"""One build that has not finished, from its base to its memory checkpoint."""

import asyncio
import contextlib
import time
from pathlib import Path

from msgspec.structs import replace

from engine.errors import StepFailed
from engine.records import Build, JobRecord, Launch
from engine.templates.build_vm import BuildVm
from engine.templates.builds import steps
from engine.templates.builds.bases import Bases
from engine.templates.builds.cache import BuildCache
from engine.templates.builds.log import BuildLog
from engine.templates.builds.plans import BuildPlan
from engine.templates.builds.stack import Stack
from engine.util.failpoints import failpoint

_MAX_HELD_UPLOADS = 1000


class Job:
    def __init__(self, record: JobRecord) -> None:
        self.record, self.log = record, BuildLog()
        self.queued: asyncio.Task[object] | None = None
        self.vm: BuildVm | None = None
        # The idempotency key of the request that started the job.
        self.started_with: str | None = None
        self.cancelled: str | None = None
        self.stirred = asyncio.Event()  # Set when the job is started or cancelled.
        self.plan: BuildPlan | None = None
        self.holds = contextlib.ExitStack()
        self._held: set[Path] = set()

    def hold(self, cache: BuildCache, upload: Path) -> None:
        """Keep an upload from eviction until the job ends."""
        if upload not in self._held and len(self._held) < _MAX_HELD_UPLOADS:
            self._held.add(upload)
            self.holds.enter_context(cache.needing(upload))

    def cancel(self, reason: str) -> None:
        self.cancelled = self.cancelled or reason
        self.stirred.set()
        if self.queued:
            self.queued.cancel()
        if self.vm:
            self.vm.abort(StepFailed(reason))

    async def build(self, plan: BuildPlan, stack: Stack, bases: Bases) -> Build:
        base = plan.base if isinstance(plan.base, str) else plan.base.name
        self.log.begin("base", f"FROM {base}")
        await bases.lay(stack, plan.base)
        as_it_was = stack.top if isinstance(plan.base, str) else None
        for number, step in enumerate(plan.steps, 1):
            self.log.begin(str(number), f"[{number}/{len(plan.steps)}] {step.title}")
            stack.force = stack.force or step.force
            await steps.apply(stack, step.action)
            await failpoint("build.stepped")
        self.log.begin("finalize", "Booting the template, to save its memory")
        if plan.ending and stack.top is not as_it_was:
            await steps.end(stack, plan.ending)
        if self.record.min_free_disk_mib:
            await steps.make_room(stack, self.record.min_free_disk_mib)
        environment = stack.environment
        if plan.start or plan.ready:
            launch = Launch(plan.start, plan.ready, environment.user, environment.workdir)
            if environment.launch and not plan.start:
                launch = replace(environment.launch, ready=plan.ready)
            environment = replace(environment, launch=launch)
        build = Build(
            id=self.record.id,
            checkpoint_id=stack.top.id,
            shape=self.record.shape,
            disk_mib=stack.top.disk_mib,
            environment=environment,
            created_at=self.record.created_at,
            tagged_at=0,
            ceiling=self.record.ceiling,
            furnishing=stack.furnishing,
        )
        booted = await bases.booter.boot(stack.vm, build, build.shape, self.record.template_id)
        key = bases.booter.key(build.shape)
        return replace(build, booted={key: booted.id}, tagged_at=time.time())
