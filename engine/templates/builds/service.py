"""The operations on builds. A template changes only when a build of it has succeeded."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from engine.errors import EngineError, HostFull, InvalidRequest, NotFound, StepFailed, explained
from engine.records import DEFAULT_TAG, Ceiling, JobRecord, JobStatus, Shape, Template, new_build_id
from engine.store import files
from engine.store.tables import Table
from engine.templates.build_vm import BuildVms
from engine.templates.builds.bases import Bases
from engine.templates.builds.cache import BuildCache
from engine.templates.builds.job import Job
from engine.templates.builds.log import BuildEntry
from engine.templates.builds.plans import BuildPlan, CopyFiles
from engine.templates.builds.stack import Stack
from engine.templates.catalog import Catalog, checked_tags
from engine.util.failpoints import failpoint
from engine.util.tasks import Tasks

DEFAULT_SHAPE = Shape(2, 1024)
MAX_UNFINISHED = 200
KEPT_FINISHED = 1000
START_WITHIN_S = 2 * 3600  # Long, because a client sends its uploads before it starts the build.
_INTERRUPTED = "the server stopped during the build"
_log = logging.getLogger(__name__)


class DiskQuota(Protocol):
    async def require_disk(self, owner: str) -> None:
        """Raise an error if the owner or the host has no room for anything new."""


class Builds:
    def __init__(
        self,
        records: Table[JobRecord],
        catalog: Catalog,
        build_vms: BuildVms,
        cache: BuildCache,
        bases: Bases,
        quotas: DiskQuota,
        logs: Path,
        tasks: Tasks,
    ) -> None:
        self._records, self._catalog, self._build_vms = records, catalog, build_vms
        self._cache, self._bases, self._logs, self._tasks = cache, bases, logs, tasks
        self._quotas = quotas
        logs.mkdir(mode=0o700, exist_ok=True)
        self._jobs: dict[str, Job] = {}
        self._slots = asyncio.Semaphore(max(2, (os.cpu_count() or 1) // 2))
        self._seeing_through: dict[asyncio.Task[None], str] = {}  # With each build's owner.
        self._naming = asyncio.Lock()  # Keeps a template from removal while a new build claims it.

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for record in list(self._records.rows.values()):
            if not record.finished:
                published = self._catalog.current(record.template_id, record.id)
                await self._finish(Job(record), None if published else _INTERRUPTED)
        await self._cache.trim()
        try:
            yield
        finally:
            for job in self._jobs.values():
                job.cancel(_INTERRUPTED)

    async def request(
        self,
        owner: str,
        name: str,
        tags: Sequence[str],
        shape: Shape,
        ceiling: Ceiling,
        min_free_disk_mib: int,
    ) -> JobRecord:
        """Register a build, which waits for its uploads and its plan."""
        reference = self._catalog.check_name(owner, name)
        tags = checked_tags([*([reference.tag] if reference.tag else []), *tags]) or [DEFAULT_TAG]
        ceiling.check(shape)
        self._build_vms.machines.require_possible(shape)
        await self._quotas.require_disk(owner)

        async def work() -> JobRecord:
            async with self._naming:
                if self.count_unfinished(owner) >= MAX_UNFINISHED:
                    raise HostFull(f"a team can have at most {MAX_UNFINISHED} unfinished builds")
                template = await self._catalog.add(owner, reference.name, {})
                record = JobRecord(
                    id=new_build_id(),
                    owner=owner,
                    template_id=template.id,
                    tags=list(tags),
                    shape=shape,
                    ceiling=ceiling,
                    min_free_disk_mib=min_free_disk_mib,
                    status=JobStatus.WAITING,
                    created_at=time.time(),
                    updated_at=time.time(),
                )
                await self._records.put(record)
                job = self._jobs[record.id] = Job(record)
            if self._tasks.closing:
                job.cancel(_INTERRUPTED)
            task = self._tasks.spawn(self._see_through(job))
            self._seeing_through[task] = owner
            task.add_done_callback(self._seeing_through.pop)
            return record

        return await self._tasks.complete(work())

    def has_upload(self, owner: str, template_id: str, label: str) -> bool:
        """Say whether an upload exists, and keep it for this template's waiting builds."""
        upload = self._cache.upload(owner, label)
        for job in self._jobs_of(template_id):
            job.hold(self._cache, upload)
        return upload.exists()

    async def store_upload(
        self, owner: str, label: str, size: int, content: AsyncIterable[bytes]
    ) -> None:
        await self._quotas.require_disk(owner)
        await self._cache.receive(self._cache.upload(owner, label), size, content)
        await self._tasks.complete(self._cache.trim())
        self._build_vms.collect_garbage()

    async def clear_cache(self) -> int:
        """Empty the build cache, and return how many bytes that freed."""
        freed = await self._tasks.complete(self._cache.trim(everything=True))
        self._build_vms.collect_garbage()
        return freed

    def start(self, record: JobRecord, plan: BuildPlan, key: str | None = None) -> None:
        """Start a waiting build.

        Older builds of its template lose the tags that it sets, and are cancelled if none remain.
        """
        job = self._jobs.get(record.id)
        if job and key and key == job.started_with:
            return
        if job is None or job.stirred.is_set():
            raise InvalidRequest(f"build {record.id} is not waiting: it was started or cancelled")
        for other in self._jobs_of(record.template_id):
            if other.record.created_at < record.created_at:
                left = [tag for tag in other.record.tags if tag not in record.tags]
                if left:
                    other.record = replace(other.record, tags=left)
                else:
                    other.cancel("a newer build of the same template and tag was started")
        for action in (step.action for step in plan.steps):
            if isinstance(action, CopyFiles):
                job.hold(self._cache, self._cache.upload(record.owner, action.upload))
        job.record = replace(job.record, status=JobStatus.BUILDING, updated_at=time.time())
        job.plan, job.started_with = plan, key
        job.stirred.set()

    def abandon(self, record: JobRecord, reason: str) -> None:
        """End a build that is still waiting."""
        job = self._jobs.get(record.id)
        if job and not job.stirred.is_set():
            job.cancel(reason)

    def get(self, owner: str, build_id: str) -> JobRecord:
        job = self._jobs.get(build_id)
        record = job.record if job else self._records.rows.get(build_id)
        if record is None or record.owner != owner:
            raise NotFound(f"build '{build_id[:64]}' not found")
        return record

    def history(self, owner: str) -> list[JobRecord]:
        """Return the owner's builds, oldest first."""
        records = (self.get(owner, each.id) for each in self._records.owned_by(owner))
        return sorted(records, key=lambda each: each.created_at)

    def count_unfinished(self, owner: str) -> int:
        return sum(job.record.owner == owner for job in self._jobs.values())

    async def log(self, record: JobRecord) -> Sequence[BuildEntry]:
        if job := self._jobs.get(record.id):
            return job.log.entries
        try:
            saved = await asyncio.to_thread((self._logs / record.id).read_bytes)
            return msgspec.json.decode(saved, type=list[BuildEntry])
        except (FileNotFoundError, msgspec.MsgspecError):
            return []

    async def delete_template(self, owner: str, text: str) -> None:
        def cancel_builds(template: Template) -> bool:
            for job in self._jobs_of(template.id):
                job.cancel("its template was deleted")
            return True

        async def work() -> None:
            async with self._naming:
                await self._catalog.delete(owner, text, cancel_builds)

        await self._tasks.complete(work())

    def cancel_all(self, owner: str, reason: str) -> None:
        for job in self._jobs.values():
            if job.record.owner == owner:
                job.cancel(reason)

    def unfinished(self) -> list[JobRecord]:
        """Return the builds that wait or run, and those whose end is not recorded yet."""
        return [job.record for job in self._jobs.values()]

    async def record_ends(self) -> None:
        """Record the ends of builds that could not be recorded when they happened."""
        for record in self.unfinished():
            if record.finished:
                await self._records.put(record)
                self._jobs.pop(record.id, None)

    async def erase(self, owner: str) -> None:
        """Delete an owner's templates, snapshots, builds and cache."""

        async def work() -> None:
            for record in self._records.owned_by(owner):
                (self._logs / record.id).unlink(missing_ok=True)
                await self._records.delete(record.id)
                self._jobs.pop(record.id, None)  # One whose end could not be recorded.
            await self._cache.erase(owner)
            self._build_vms.collect_garbage()

        self.cancel_all(owner, "its team was deleted")
        if unfinished := [task for task, whose in self._seeing_through.items() if whose == owner]:
            await asyncio.wait(unfinished)
        for template in self._catalog.templates(owner):
            with contextlib.suppress(NotFound):  # In a cluster, every node does this.
                await self.delete_template(owner, template.id)
        await self._tasks.complete(work())

    def _jobs_of(self, template_id: str) -> list[Job]:
        return [job for job in self._jobs.values() if job.record.template_id == template_id]

    async def _see_through(self, job: Job) -> None:
        error: str | None = "internal error; see the server's log"
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job.stirred.wait(), START_WITHIN_S)
            if job.cancelled or job.plan is None:
                raise StepFailed(f"it was not started within {START_WITHIN_S // 3600} hours")
            async with self._turn_of(job):
                with explained("build the template"):
                    await self._build(job, job.plan)
            error = None
        except EngineError as failure:
            error = job.cancelled or str(failure)
        finally:
            job.holds.close()
            job.plan = None  # It may hold a password.
            await self._finish(job, error)

    @contextlib.asynccontextmanager
    async def _turn_of(self, job: Job) -> AsyncIterator[None]:
        if self._slots.locked():
            job.log.say("Waiting for other builds to finish")
        job.queued = asyncio.create_task(self._slots.acquire())
        await asyncio.wait([job.queued])
        if job.queued.cancelled():
            raise StepFailed(job.cancelled)
        try:
            yield
        finally:
            self._slots.release()

    async def _build(self, job: Job, plan: BuildPlan) -> None:
        async with self._build_vms.open(job.record.owner, job.log) as vm:
            job.vm = vm
            if job.cancelled:
                raise StepFailed(job.cancelled)
            stack = Stack(vm, self._cache, job.record.shape, force=plan.force)
            try:
                build = await job.build(plan, stack, self._bases)
                await failpoint("build.booted")
                async with self._naming:
                    vm.require_wanted()
                    builds = dict.fromkeys(job.record.tags, build)
                    await self._catalog.add(vm.owner, job.record.template_id, builds)
                await failpoint("build.published")
            finally:
                with contextlib.suppress(EngineError):
                    await self._cache.touch(stack.keys)
                    await self._cache.trim()

    async def _finish(self, job: Job, error: str | None) -> None:
        status = JobStatus.ERROR if error else JobStatus.READY
        record = replace(job.record, status=status, updated_at=time.time())
        if error:
            job.log.fail(error)
            record = replace(record, error=error[:10_000], failed_step=job.log.step)
        else:
            job.log.say(f"Build finished in {record.updated_at - record.created_at:.0f} s")
        fields = {"build_id": record.id, "template_id": record.template_id, "team": record.owner}
        _log.info(
            "Build %s of %s: %s", record.id, record.template_id, status, extra={"fields": fields}
        )
        with contextlib.suppress(OSError):  # The disk may be full, and the outcome matters more.
            saved = msgspec.json.encode(job.log.entries)
            await asyncio.to_thread(files.write_durably, self._logs / record.id, saved)
        try:
            async with self._naming:
                await self._drop_if_never_built(job)
                await self._records.put(record)
                self._jobs.pop(record.id, None)
            finished = [each for each in self.history(record.owner) if each.finished]
            for old in finished[:-KEPT_FINISHED]:
                (self._logs / old.id).unlink(missing_ok=True)
                await self._records.delete(old.id)
        except EngineError as failure:
            _log.error("Cannot record the end of build %s: %s", record.id, failure)
            job.record = record

    async def _drop_if_never_built(self, job: Job) -> None:
        record = job.record
        if all(other is job for other in self._jobs_of(record.template_id)):
            with contextlib.suppress(NotFound, InvalidRequest):
                await self._catalog.delete(
                    record.owner, record.template_id, lambda template: not template.builds
                )
