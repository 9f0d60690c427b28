"""Templates and snapshots: the named things that sandboxes start from."""

import asyncio
import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from engine.errors import InvalidRequest, NotFound
from engine.records import Build, Template, new_id
from engine.store.checkpoints import CheckpointStore
from engine.store.tables import Tables
from engine.tasks import Tasks

DEFAULT_TAG = "default"
BUILT_IN = ""  # As an owner.
_REFERENCE = re.compile(r"(?:([a-z0-9_-]{1,64})/)?([a-z0-9_-]{1,128})(?::([a-z0-9_.-]{1,128}))?")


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
        tasks: Tasks,
        collect_garbage: Callable[[], None],
    ) -> None:
        self._tables, self._store, self._tasks = tables, store, tasks
        self._templates, self._collect_garbage = tables.templates, collect_garbage
        self._changing = asyncio.Lock()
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
            if template.owner in (owner, BUILT_IN) and template.id not in self._deleting
        ]
        # A snapshot can be older than a built-in template of the same name, and keeps the name.
        return max(visible, key=lambda template: template.owner, default=None)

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
        if existing and existing.owner == BUILT_IN:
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
            if template.owner == BUILT_IN:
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
