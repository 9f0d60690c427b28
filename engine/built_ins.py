"""Built-in templates: a disk from a recipe, and a memory checkpoint for each shape in use."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine import certificates
from engine.catalog import BUILT_IN, DEFAULT_TAG
from engine.egress import guest_trust
from engine.egress.authority import Authorities
from engine.errors import CheckpointUnusable, EngineError, HostError, NotFound, TemplateNotReady
from engine.fleet import Fleet, explained
from engine.guest import rituals
from engine.guest.client import Guest
from engine.images.cache import content_key, progress
from engine.images.recipes import Recipe, build_disk
from engine.records import Build, Shape, Template, new_id
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import DISK, Checkpoint
from engine.store.tables import Tables
from engine.tasks import Tasks, outcome
from envd import wire

_MAX_BOOTED_SHAPES = 16
_log = logging.getLogger(__name__)


class Readiness(NamedTuple):
    state: str  # `building`, `ready` or `failed`.
    detail: str = ""


class BuiltIns:
    def __init__(
        self,
        tables: Tables,
        store: CheckpointStore,
        fleet: Fleet,
        tasks: Tasks,
        authorities: Authorities,
        cache_dir: Path,
        collect_garbage: Callable[[], None],
    ) -> None:
        self._templates, self._store, self._fleet, self._tasks = (
            tables.templates,
            store,
            fleet,
            tasks,
        )
        self._authorities, self._cache_dir, self._collect_garbage = (
            authorities,
            cache_dir,
            collect_garbage,
        )
        self._recipes: dict[str, Recipe] = {}
        self._readiness: dict[str, Readiness] = {}
        self._began = time.monotonic()
        self._booting: dict[tuple[str, Shape], asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def installing(self, recipes: list[Recipe]) -> AsyncIterator[None]:
        """Enter once the first is ready. Whatever the others need goes on in the background."""
        self._recipes = {recipe.name: recipe for recipe in recipes}
        for recipe in recipes[:1]:
            await self._install(recipe)
        background = []
        for recipe in recipes[1:]:
            if self._booted_id(recipe.name, recipe.shape) and await self._has_disk(recipe):
                self._readiness[recipe.name] = Readiness("ready")
            else:
                self._readiness[recipe.name] = Readiness("building", "starting")
                background.append(asyncio.create_task(self._install_or_explain(recipe)))
        try:
            yield
        finally:
            for task in (*background, *self._booting.values()):
                task.cancel()

    def readiness(self) -> dict[str, Readiness]:
        return dict(self._readiness)

    def require_ready(self, name: str) -> None:
        state, detail = self._readiness.get(name, Readiness("ready"))
        if state == "building":
            elapsed = f"{time.monotonic() - self._began:.0f} s so far"
            raise TemplateNotReady(
                f"the template '{name}' is still being built: {detail}, {elapsed}"
            )
        if state == "failed":
            raise HostError(
                f"the template '{name}' could not be built; a restart tries again: {detail}"
            )

    async def booted(self, name: str, shape: Shape) -> Checkpoint:
        """Return a template's memory checkpoint for `shape`, made at the first call."""
        if name not in self._recipes:
            raise NotFound(
                f"template '{name}' is not among those that this server was told to build"
            )
        while True:
            checkpoint_id = self._booted_id(name, shape)
            if checkpoint_id and (checkpoint := await self._load(checkpoint_id)):
                return checkpoint
            if (name, shape) not in self._booting:
                task = self._booting[name, shape] = self._tasks.spawn(self._boot(name, shape))
                task.add_done_callback(lambda _: self._booting.pop((name, shape)))
            await outcome(self._booting[name, shape])

    def _template(self, name: str) -> Template | None:
        rows = self._templates.rows.values()
        return next((each for each in rows if (each.owner, each.name) == (BUILT_IN, name)), None)

    def _build(self, name: str) -> Build | None:
        template = self._template(name)
        return template.builds[DEFAULT_TAG] if template else None

    def _fingerprint(self, name: str) -> str:
        """A booted checkpoint is of use only while this stays the same."""
        recipe = msgspec.json.encode(self._recipes[name])
        return content_key(
            self._fleet.fingerprint, self._authorities.current, guest_trust.INSTALL, recipe
        )

    def _booted_key(self, name: str, shape: Shape) -> str:
        return f"{shape.vcpus}x{shape.memory_mib}@{self._fingerprint(name)}"

    def _booted_id(self, name: str, shape: Shape) -> str | None:
        build = self._build(name)
        return build.booted.get(self._booted_key(name, shape)) if build else None

    async def _has_disk(self, recipe: Recipe) -> bool:
        build = self._build(recipe.name)
        return bool(
            build and build.recipe_key == recipe.key and await self._load(build.checkpoint_id)
        )

    async def _load(self, checkpoint_id: str) -> Checkpoint | None:
        try:
            return await self._store.load(checkpoint_id, BUILT_IN)
        except CheckpointUnusable as error:
            _log.warning("A built-in template is made again, as %s", error)
            return None

    async def _install_or_explain(self, recipe: Recipe) -> None:
        try:
            await self._install(recipe)
        except EngineError as error:
            _log.error("The %s template could not be built: %s", recipe.name, error)
            self._readiness[recipe.name] = Readiness("failed", str(error))

    async def _install(self, recipe: Recipe) -> None:
        """Redo only what is outdated or damaged."""

        def report(step: str) -> None:
            _log.info("The %s template: %s", recipe.name, step)
            self._readiness[recipe.name] = Readiness("building", step)

        with explained(f"install the {recipe.name} template"):
            disk = None
            if not await self._has_disk(recipe):
                disk = await _in_abandonable_thread(
                    lambda: build_disk(self._cache_dir, recipe, report)
                )
                report("storing its disk")
            await self._tasks.complete(self._record(recipe, disk))
            self._readiness[recipe.name] = Readiness("building", "booting it, the last step")
            await self.booted(recipe.name, recipe.shape)
        self._readiness[recipe.name] = Readiness("ready")

    async def _record(self, recipe: Recipe, new_disk: Path | None) -> None:
        old, current = self._build(recipe.name), self._fingerprint(recipe.name)
        with contextlib.ExitStack() as stack:
            if new_disk:
                draft = stack.enter_context(self._store.draft())
                await asyncio.to_thread(files.clone, new_disk, draft / DISK)
                await self._store.finish(draft, owner=BUILT_IN, shape=recipe.shape)
                checkpoint_id, booted = draft.name, {}
            else:
                assert old
                checkpoint_id = old.checkpoint_id
                booted = {key: each for key, each in old.booted.items() if key.endswith(current)}
            build = Build(
                checkpoint_id=checkpoint_id,
                shape=recipe.shape,
                has_memory=False,
                environment=replace(recipe.environment, authority=self._authorities.current),
                created_at=time.time(),
                recipe_key=recipe.key,
                booted=booted,
            )
            await self._put(recipe.name, build)

    async def _put(self, name: str, build: Build) -> None:
        template = self._template(name) or Template(
            id=new_id(), owner=BUILT_IN, name=name, builds={}
        )
        await self._templates.put(replace(template, builds={DEFAULT_TAG: build}))
        self._collect_garbage()

    async def _boot(self, name: str, shape: Shape) -> None:
        build = self._build(name)
        assert build
        disk, environment = await self._store.load(build.checkpoint_id, BUILT_IN), build.environment
        variables = {**guest_trust.VARIABLES, **environment.variables}
        identity = wire.Identity("", variables, environment.user, environment.workdir)
        with progress(f"Booting the {name} template with {shape}"):
            machine = await self._fleet.start(disk, identity, None, boot_as=shape)
            try:
                await self._furnish(machine.guest, self._recipes[name])
                saving = self._fleet.checkpoint(machine, BUILT_IN, memory=True, keep_frozen=True)
                async with saving as checkpoint, self._changing:
                    build = self._build(name) or build
                    booted = [*build.booted.items(), (self._booted_key(name, shape), checkpoint.id)]
                    del booted[1 : 1 - _MAX_BOOTED_SHAPES]  # The first is the default shape.
                    await self._put(name, replace(build, booted=dict(booted)))
            finally:
                await self._fleet.destroy(machine)
                self._collect_garbage()

    async def _furnish(self, guest: Guest, recipe: Recipe) -> None:
        async def content(text: str) -> AsyncIterator[bytes]:
            yield text.encode()

        ca = certificates.public_part(self._authorities.pem(self._authorities.current))
        await rituals.run_script(guest, guest_trust.INSTALL, "root", CA=ca)
        for path, text in recipe.boot_files.items():
            await guest.write_file(wire.WriteFile(path, "root"), content(text))
        if recipe.environment.start:
            await rituals.run_script(guest, recipe.environment.start, "root")
        await rituals.run_script(guest, recipe.warm_up)
        await rituals.flush(guest)


async def _in_abandonable_thread(work: Callable[[], Path]) -> Path:
    """The server can stop without waiting for it, which also ends the programs that it runs."""
    result: concurrent.futures.Future[Path] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
