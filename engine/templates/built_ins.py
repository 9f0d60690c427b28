"""Built-in templates, whose disks are made on the host from recipes of our own."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine.egress import guest_trust
from engine.egress.authority import Authorities
from engine.errors import (
    CheckpointUnusable,
    EngineError,
    HostError,
    NotFound,
    TemplateMissing,
    TemplateNotReady,
    Unavailable,
    explained,
)
from engine.records import BUILT_IN, DEFAULT_TAG, BootSetup, Build, new_build_id
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import DISK
from engine.templates.booting import Booter
from engine.templates.catalog import Catalog, Reference, Tagged
from engine.templates.recipes import Recipe, build_disk
from engine.util.tasks import Tasks
from engine.vm.pool import Pool

_log = logging.getLogger(__name__)


class Readiness(NamedTuple):
    state: str  # `building`, `ready` or `failed`.
    detail: str = ""


class BuiltIns:
    def __init__(
        self,
        catalog: Catalog,
        store: CheckpointStore,
        booter: Booter,
        pool: Pool,
        tasks: Tasks,
        authorities: Authorities,
        cache_dir: Path,
    ) -> None:
        self._catalog, self._store, self._booter, self._pool = catalog, store, booter, pool
        self._tasks, self._authorities, self._cache_dir = tasks, authorities, cache_dir
        self._readiness: dict[str, Readiness] = {}
        self._began = time.monotonic()

    @contextlib.asynccontextmanager
    async def installing(self, recipes: list[Recipe]) -> AsyncIterator[None]:
        """Install the first recipe before the block begins, and the others in the background."""
        for recipe in recipes[:1]:
            await self._install(recipe)
        background = []
        for recipe in recipes[1:]:
            if await self._is_at_hand(recipe):
                await self._install_or_explain(recipe)  # At once, as there is nothing to make.
            else:
                self._readiness[recipe.name] = Readiness("building", "starting")
                background.append(
                    self._tasks.keep(functools.partial(self._install_or_explain, recipe))
                )
        try:
            yield
        finally:
            for task in background:
                task.cancel()

    def readiness(self) -> dict[str, Readiness]:
        return dict(self._readiness)

    def pooled(self, name: str) -> int:
        """Return how many VMs of a built-in template are ready in the pool."""
        with contextlib.suppress(NotFound):
            return self._pool.count(self._catalog.resolve(BUILT_IN, name).build.booted.values())
        return 0

    def resolve(self, owner: str, text: str) -> Tagged:
        """Resolve a name as the catalog does, but say why a built-in template is not ready."""
        reference = Reference.parse(text)
        found = self._catalog.visible(owner, reference)
        if found and found.owner != BUILT_IN:
            return self._catalog.resolve(owner, text)
        name = reference.name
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
        source = self._catalog.resolve(owner, text)
        if source.template.owner == BUILT_IN and source.template.name not in self._readiness:
            raise TemplateMissing(
                f"template '{name}' is not among those that this server was told to build", name
            )
        return source

    async def _with_disk(self, recipe: Recipe) -> Build | None:
        """Return the installed build, if it has the disk that the recipe would make."""
        try:
            build = self._catalog.resolve(BUILT_IN, recipe.name).build
            await self._store.load(build.checkpoint_id, BUILT_IN)
        except NotFound:
            return None
        except CheckpointUnusable as error:
            _log.warning("A built-in template is made again, as %s", error)
            return None
        return build if build.recipe_key == recipe.key else None

    def _as_of_today(self, build: Build, recipe: Recipe) -> Build:
        authority = self._authorities.current
        trusted = guest_trust.files(self._authorities.pem(authority))
        furnishing = BootSetup(recipe.boot_files | trusted, guest_trust.INSTALL, recipe.warm_up)
        environment = replace(recipe.environment, authority=authority)
        today = replace(build, shape=recipe.shape, environment=environment, furnishing=furnishing)
        return build if today == build else replace(today, id=new_build_id(), booted={})

    async def _install_or_explain(self, recipe: Recipe) -> None:
        try:
            await self._install(recipe)
        except Unavailable:
            raise  # In the background, it is tried again.
        except EngineError as error:
            _log.error("The %s template could not be built: %s", recipe.name, error)
            self._readiness[recipe.name] = Readiness("failed", str(error))
        except Exception:
            _log.exception("The %s template could not be built", recipe.name)
            self._readiness[recipe.name] = Readiness("failed", "see the server's log")

    async def _install(self, recipe: Recipe) -> None:
        """Install a template, making again only the parts that are outdated or damaged."""

        def report(step: str) -> None:
            _log.info("The %s template: %s", recipe.name, step)
            self._readiness[recipe.name] = Readiness("building", step)

        with explained(f"install the {recipe.name} template"):
            source = await self._installed(recipe)
            if source is None:
                async with self._catalog.turn(f"install {recipe.name}"):
                    source = await self._installed(recipe) or await self._make(recipe, report)
            self._readiness[recipe.name] = Readiness("building", "booting it, the last step")
            checkpoint = await self._booter.checkpoint(source, recipe.shape)
        self._pool.stock(checkpoint, source.build.environment, math.inf)
        self._readiness[recipe.name] = Readiness("ready")

    async def _is_at_hand(self, recipe: Recipe) -> bool:
        """Say whether there is nothing to make, and nothing to fetch from a cluster's store."""
        with contextlib.suppress(NotFound):
            build = self._catalog.resolve(BUILT_IN, recipe.name).build
            if self._store.has(build.checkpoint_id) and self._booter.is_booted(build):
                return await self._installed(recipe) is not None
        return False

    async def _installed(self, recipe: Recipe) -> Tagged | None:
        """Return the template if its disk and its record are both up to date."""
        build = await self._with_disk(recipe)
        if build and build == self._as_of_today(build, recipe):
            return self._catalog.resolve(BUILT_IN, recipe.name)
        return None

    async def _make(self, recipe: Recipe, report: Callable[[str], None]) -> Tagged:
        if build := await self._with_disk(recipe):
            return await self._tasks.complete(self._record(build, recipe))
        disk = await _in_abandonable_thread(lambda: build_disk(self._cache_dir, recipe, report))
        report("storing its disk")
        return await self._tasks.complete(self._store_disk(disk, recipe))

    async def _store_disk(self, disk: Path, recipe: Recipe) -> Tagged:
        with self._store.draft() as draft:
            async with self._store.space.taking(disk.stat().st_blocks // 2048, use_reserve=True):
                await asyncio.to_thread(files.clone, disk, draft / DISK)
            await self._store.finish(draft, owner=BUILT_IN, shape=recipe.shape)
            build = Build(
                id=new_build_id(),
                checkpoint_id=draft.name,
                shape=recipe.shape,
                disk_mib=recipe.disk_mib,
                environment=recipe.environment,
                created_at=time.time(),
                tagged_at=time.time(),
                recipe_key=recipe.key,
            )
            return await self._record(build, recipe)

    async def _record(self, build: Build, recipe: Recipe) -> Tagged:
        builds = {DEFAULT_TAG: self._as_of_today(build, recipe)}
        return Tagged(await self._catalog.add(BUILT_IN, recipe.name, builds), DEFAULT_TAG)


async def _in_abandonable_thread(work: Callable[[], Path]) -> Path:
    """Run `work` in a thread that a stopping server does not wait for. Its programs end too."""
    result: concurrent.futures.Future[Path] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
