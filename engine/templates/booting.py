"""Boots templates to make their memory checkpoints.

There is one for each shape in use, and each is made again after an upgrade.
"""

import asyncio
import logging
import shlex
from collections.abc import Mapping

from engine.errors import CheckpointUnusable, EngineError, StepFailed, TemplateNotReady
from engine.guest import scripts, services
from engine.guest.scripts import Transcript
from engine.records import BUILT_IN, Build, Shape, Template
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import Checkpoint
from engine.templates.build_vm import BuildVm, BuildVms
from engine.templates.catalog import Catalog, Tagged
from engine.util.tasks import Tasks, outcome
from engine.vm.images.cache import progress

_MAX_BOOTED_SHAPES = 16
# Time for pending work to finish before the save, such as journald handling a line. Every sandbox
# would otherwise have to do that work.
_SETTLE_S = 0.5
_log = logging.getLogger(__name__)


class Booter:
    def __init__(
        self,
        catalog: Catalog,
        store: CheckpointStore,
        build_vms: BuildVms,
        tasks: Tasks,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._catalog, self._store, self._build_vms, self._tasks = catalog, store, build_vms, tasks
        self._labels = labels or {}
        self._platform = f"@{build_vms.machines.fingerprint}"
        # The fingerprints of a cluster's other nodes, whose checkpoints are kept too.
        self.other_platforms: set[str] = set()
        self._booting: dict[tuple[str, Shape], asyncio.Task[None]] = {}

    def key(self, shape: Shape) -> str:
        return f"{shape.vcpus}x{shape.memory_mib}{self._platform}"

    def is_booted(self, build: Build) -> bool:
        return self.key(build.shape) in build.booted

    async def checkpoint(self, source: Tagged, shape: Shape) -> Checkpoint:
        """Return the checkpoint that a sandbox starts from, booting the template if necessary.

        A snapshot's checkpoint is returned as it was taken, whatever `shape` is.
        """
        template, build = source.template, source.build
        if build.source_sandbox:
            return await self._store.load(build.checkpoint_id, template.owner)
        slot = build.id, shape
        while True:
            if checkpoint_id := build.booted.get(self.key(shape)):
                try:
                    return await self._store.load(checkpoint_id, template.owner)
                except CheckpointUnusable as error:
                    _log.warning("The %s template is made again, as %s", template.name, error)
            if slot not in self._booting:
                self._booting[slot] = self._tasks.spawn(self._add_shape(template, build, shape))
                self._booting[slot].add_done_callback(lambda _: self._booting.pop(slot))
            await outcome(self._booting[slot])
            if not (current := self._catalog.current(template.id, build.id)):
                raise TemplateNotReady(f"'{template.name}' was rebuilt meanwhile; try again")
            build = current

    async def catch_up(self, templates: Mapping[str, Template]) -> None:
        """Boot, one by one, the users' templates that an upgrade has outdated."""
        tagged = [
            (template.id, tag)
            for template in templates.values()
            for tag in template.builds
            if template.owner != BUILT_IN
        ]
        for template_id, tag in tagged:
            template = templates.get(template_id)  # It may have changed during earlier boots.
            build = template.builds.get(tag) if template else None
            if template and build and not build.source_sandbox and not self.is_booted(build):
                try:
                    await self.checkpoint(Tagged(template, tag), build.shape)
                except EngineError as error:
                    # A failed command's message quotes the user's text, so it is not logged. The
                    # user sees it at the next create.
                    why = "its commands fail" if isinstance(error, StepFailed) else str(error)
                    _log.error("Cannot boot %s:%s: %r", template.name, tag, why)
                except Exception:
                    _log.exception("Cannot boot %s:%s", template.name, tag)

    async def boot(
        self, vm: BuildVm, build: Build, shape: Shape, template_id: str = ""
    ) -> Checkpoint:
        vm.keep(build.checkpoint_id)
        disk = await self._store.load(build.checkpoint_id, vm.owner, disk_only=True)
        guest, furnishing = await vm.start(disk, build.environment, shape), build.furnishing
        ids = {"template": template_id, "build": build.id}
        labels = {path: text.format_map(ids) for path, text in self._labels.items()}
        await scripts.write_files(guest, labels | furnishing.files)
        programs = [path for path, text in furnishing.files.items() if text.startswith("#!")]
        if furnishing.script:
            marking = f"chmod +x {shlex.join(programs)}\n" if programs else ""
            await scripts.run_own(guest, marking + furnishing.script)
        await services.start(guest, build.environment, vm.transcript)
        try:
            await scripts.run_own(guest, furnishing.warm_up or ":", build.environment.user)
        except StepFailed as error:
            if vm.owner == BUILT_IN:
                raise
            vm.transcript.say(f"Its base could not be warmed up: {error}", "warn")
        await asyncio.sleep(_SETTLE_S)
        return await vm.save(memory=True, template=True)

    async def _add_shape(self, template: Template, build: Build, shape: Shape) -> None:
        key = self.key(shape)
        async with self._catalog.turn(f"boot {build.id} as {key}"):
            current = self._catalog.current(template.id, build.id) or build
            if current.booted.get(key) in (None, build.booted.get(key)):
                await self._boot_and_record(template, build, shape)

    async def _boot_and_record(self, template: Template, build: Build, shape: Shape) -> None:
        def with_it(booted: dict[str, str]) -> dict[str, str]:
            current = {key: each for key, each in booted.items() if key.endswith(self._platform)}
            current[self.key(shape)] = checkpoint.id
            others = [key for key in current if key != self.key(build.shape)]
            foreign = {
                key: each
                for key, each in booted.items()
                if key not in current and key.partition("@")[2] in self.other_platforms
            }
            return foreign | {
                key: current[key] for key in current if key not in others[: 1 - _MAX_BOOTED_SHAPES]
            }

        async with self._build_vms.open(template.owner, Transcript()) as vm:
            try:
                with progress(f"Booting the {template.name} template with {shape}"):
                    checkpoint = await self.boot(vm, build, shape, template.id)
            except StepFailed as error:
                said = vm.transcript.ending()
                raise StepFailed(
                    f"the template '{template.name}' does not start with {shape}: {error}\n{said}"
                ) from None
            await self._store.publish(checkpoint.id)
            await self._catalog.update_booted(template.id, build.id, with_it)
