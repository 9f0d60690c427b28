"""Templates and snapshots: the named things that sandboxes start from."""

import asyncio
import collections
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine import certificates
from engine.egress import guest_trust
from engine.egress.authority import Authorities
from engine.errors import CheckpointUnusable, InvalidRequest, NotFound
from engine.fleet import Fleet
from engine.guest import rituals
from engine.images.cache import progress
from engine.images.recipes import Recipe
from engine.records import Build, Shape, Template, new_id
from engine.store import files
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import DISK, Checkpoint
from engine.store.tables import Tables
from engine.tasks import Tasks
from envd import wire

DEFAULT_TAG = "default"
_BUILT_IN = ""
_MAX_BOOTED_SHAPES = 16
_REFERENCE = re.compile(r"(?:([a-z0-9_-]{1,64})/)?([a-z0-9_-]{1,128})(?::([a-z0-9_.-]{1,128}))?")
_log = logging.getLogger(__name__)


class Reference(NamedTuple):
    """`[owner/]name[:tag]`, where the name may be an id."""

    owner: str | None
    name: str
    tag: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        match = _REFERENCE.fullmatch(text.lower()) if text.isascii() else None
        if not match:
            raise InvalidRequest(
                f"invalid template name {text[:200]!r}: use [team/]name[:tag], each of at most 128 "
                "letters, digits, dashes and underscores, with dots too in the tag"
            )
        return cls(match[1], match[2], match[3])


class Tagged(NamedTuple):
    template: Template
    tag: str

    @property
    def build(self) -> Build:
        return self.template.builds[self.tag]


class Catalog:
    def __init__(
        self,
        tables: Tables,
        store: CheckpointStore,
        fleet: Fleet,
        tasks: Tasks,
        authorities: Authorities,
        collect_garbage: Callable[[], None],
    ) -> None:
        self._tables, self._store, self._fleet, self._tasks = tables, store, fleet, tasks
        self._templates, self._collect_garbage = tables.templates, collect_garbage
        self._authorities = authorities
        # A booted checkpoint is of use only while this stays the same.
        self._fingerprint = f"{fleet.fingerprint}-{authorities.current}"
        self._changing = asyncio.Lock()
        self._booting: dict[tuple[str, Shape], asyncio.Task[None]] = {}
        self._in_use: collections.Counter[str] = collections.Counter()
        self._deleting: set[str] = set()

    def find(self, owner: str, reference: Reference) -> Template | None:
        if reference.owner not in (None, owner):
            return None
        rows = self._templates.rows
        by_id = [rows[reference.name]] if reference.name in rows else []
        visible = [
            template
            for template in by_id or (each for each in rows.values() if each.name == reference.name)
            if template.owner in (owner, _BUILT_IN) and template.id not in self._deleting
        ]
        return visible[0] if visible else None

    def resolve(self, owner: str, text: str) -> Tagged:
        reference = Reference.parse(text)
        template, tag = self.find(owner, reference), reference.tag or DEFAULT_TAG
        if template is None:
            raise NotFound(f"template '{text}' not found")
        if tag not in template.builds:
            raise NotFound(f"tag '{tag}' does not exist for template '{reference.name}'")
        return Tagged(template, tag)

    def snapshots(self, owner: str) -> list[Tagged]:
        owned = (each for each in self._templates.rows.values() if each.owner == owner)
        return [Tagged(template, tag) for template in owned for tag in template.builds]

    @contextlib.contextmanager
    def using(self, source: Tagged) -> Iterator[None]:
        """Keep a template from deletion until the sandbox made from it is recorded."""
        self._in_use[source.template.id] += 1
        try:
            with self._store.pinned(source.build.checkpoint_id):
                yield
        finally:
            self._in_use -= collections.Counter([source.template.id])

    def check_snapshot_name(self, owner: str, name: str) -> Reference:
        reference = Reference.parse(name)
        if reference.owner not in (None, owner):
            raise InvalidRequest(f"a snapshot's name cannot begin with another team's: '{name}'")
        existing = self.find(owner, reference)
        if existing and existing.owner == _BUILT_IN:
            raise InvalidRequest(f"'{reference.name}' is the name of a built-in template")
        return reference

    async def add_snapshot(self, owner: str, reference: Reference | None, build: Build) -> Tagged:
        async with self._changing:
            template = self.find(owner, reference) if reference else None
            name, tag = (
                (reference.name, reference.tag or DEFAULT_TAG) if reference else (None, DEFAULT_TAG)
            )
            template = template or Template(id=new_id(), owner=owner, name=name, builds={})
            template = replace(template, builds={**template.builds, tag: build})
            await self._templates.put(template)
        self._collect_garbage()
        return Tagged(template, tag)

    async def delete(self, owner: str, text: str) -> None:
        await self._tasks.complete(self._delete(owner, text))

    async def _delete(self, owner: str, text: str) -> None:
        async with self._changing:
            template = self.find(owner, Reference.parse(text))
            if template is None:
                raise NotFound(f"template '{text}' not found")
            if template.owner == _BUILT_IN:
                raise InvalidRequest(
                    f"'{template.name}' is a built-in template and cannot be deleted"
                )
            records = self._tables.sandboxes.rows.values()
            if self._in_use[template.id] or any(
                each.template_id == template.id for each in records
            ):
                raise InvalidRequest(
                    f"cannot delete '{text}': running or paused sandboxes are based on it"
                )
            self._deleting.add(template.id)
            try:
                await self._templates.delete(template.id)
            finally:
                self._deleting.discard(template.id)
        self._collect_garbage()

    async def install(self, recipe: Recipe, build_disk: Callable[[], Path]) -> None:
        """Make a built-in template ready to restore, redoing only what is outdated or damaged."""
        template = self.find(_BUILT_IN, Reference.parse(recipe.name))
        template = template or Template(id=new_id(), owner=_BUILT_IN, name=recipe.name, builds={})
        old = template.builds.get(DEFAULT_TAG)
        with contextlib.ExitStack() as stack:
            if old and old.recipe_key == recipe.key and await self._load(old.checkpoint_id):
                checkpoint_id = old.checkpoint_id
                booted = {key: each for key, each in old.booted.items() if self._fingerprint in key}
            else:
                disk = await asyncio.to_thread(build_disk)
                draft = stack.enter_context(self._store.draft())
                with progress(f"Storing the {recipe.name} template"):
                    await asyncio.to_thread(files.clone, disk, draft / DISK)
                    await self._store.finish(draft, owner=_BUILT_IN, shape=recipe.shape)
                checkpoint_id, booted = draft.name, {}
            build = Build(
                checkpoint_id=checkpoint_id,
                shape=recipe.shape,
                has_memory=False,
                environment=replace(recipe.environment, authority=self._authorities.current),
                created_at=time.time(),
                recipe_key=recipe.key,
                warm_up=recipe.warm_up,
                booted=booted,
            )
            await self._templates.put(replace(template, builds={DEFAULT_TAG: build}))
        await self.booted(template.id, recipe.shape)

    async def booted(self, template_id: str, shape: Shape) -> Checkpoint:
        """Return a built-in template's memory checkpoint for `shape`, made at the first call."""
        key = f"{shape.vcpus}x{shape.memory_mib}@{self._fingerprint}"
        while True:
            checkpoint_id = self._templates.rows[template_id].builds[DEFAULT_TAG].booted.get(key)
            if checkpoint_id and (checkpoint := await self._load(checkpoint_id)):
                return checkpoint
            if (template_id, shape) not in self._booting:
                task = self._tasks.spawn(self._boot(template_id, shape, key))
                task.add_done_callback(lambda _: self._booting.pop((template_id, shape)))
                self._booting[template_id, shape] = task
            await self._booting[template_id, shape]

    async def _load(self, checkpoint_id: str) -> Checkpoint | None:
        try:
            return await self._store.load(checkpoint_id, _BUILT_IN)
        except CheckpointUnusable as error:
            _log.warning("A built-in template is made again, as %s", error)
            return None

    async def _boot(self, template_id: str, shape: Shape, key: str) -> None:
        template = self._templates.rows[template_id]
        build = template.builds[DEFAULT_TAG]
        disk = await self._store.load(build.checkpoint_id, _BUILT_IN)
        environment = build.environment
        identity = wire.Identity("", environment.variables, environment.user, environment.workdir)
        with progress(f"Booting the {template.name} template with {shape}"):
            machine = await self._fleet.start(disk, identity, None, boot_as=shape)
            try:
                ca = certificates.public_part(self._authorities.pem(environment.authority))
                await rituals.run_script(machine.guest, guest_trust.INSTALL, "root", CA=ca)
                await rituals.run_script(machine.guest, build.warm_up)
                await rituals.flush(machine.guest)
                saving = self._fleet.checkpoint(machine, _BUILT_IN, memory=True, keep_frozen=True)
                async with saving as checkpoint, self._changing:
                    build = self._templates.rows[template_id].builds[DEFAULT_TAG]
                    booted = [*build.booted.items(), (key, checkpoint.id)]
                    del booted[1 : 1 - _MAX_BOOTED_SHAPES]  # The first is the default shape.
                    builds = {DEFAULT_TAG: replace(build, booted=dict(booted))}
                    await self._templates.put(replace(template, builds=builds))
            finally:
                await self._fleet.destroy(machine)
                self._collect_garbage()
