"""Templates and snapshots: the named things that sandboxes start from."""

import asyncio
import collections
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from engine.errors import InvalidRequest, NotFound, TemplateMissing
from engine.records import BUILT_IN, DEFAULT_TAG, SHARED, Build, Template, new_id
from engine.store.checkpoints import CheckpointStore
from engine.store.repository import SandboxQuery
from engine.store.tables import Tables
from engine.util.tasks import Tasks

MAX_TAGS = 1000
MAX_PAST_TAGS = 1000  # Of one template, over all of its tags.
_TAG = "[a-z0-9_.-]{1,128}"
_REFERENCE = re.compile("(?:([a-z0-9_-]{1,64})/)?([a-z0-9_-]{1,128})(?::(" + _TAG + "))?")
_UUID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_T = TypeVar("_T")


class Reference(NamedTuple):
    """A template's name as users write it: `[owner/]name[:tag]`. The name may be an id."""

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

    @property
    def full_name(self) -> str:
        return f"{self.owner}/{self.name}" if self.owner else self.name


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
        self._changing, self.turn = asyncio.Lock(), tables.turn
        self._in_use: collections.Counter[str] = collections.Counter()
        self._deleting: set[str] = set()
        self._seemingly_unused: str | None = None  # The template that `delete` is examining.
        self._ids: dict[tuple[str, str | None], str] = {}  # By owner and name.
        tables.templates.follow(self._on_change)

    def find(self, owner: str, reference: Reference) -> Template | None:
        if reference.owner not in (None, owner):
            return None
        # A snapshot can be older than a built-in template of the same name, and keeps the name.
        return self._named(reference.name, owner, BUILT_IN)

    def shared(self, reference: Reference) -> Template | None:
        return self._named(reference.full_name, SHARED)

    def visible(self, owner: str, reference: Reference) -> Template | None:
        """Find a template among the team's own, then the shared ones, then the built-in ones."""
        found = self.find(owner, reference)
        if found and found.owner == owner and found.builds:
            return found
        # While a team builds its own for the first time, the shared one still serves.
        return (owner != BUILT_IN and self.shared(reference)) or found

    def get(self, owner: str, text: str) -> Template:
        reference = Reference.parse(text)
        template = self.visible(owner, reference)
        if template is None:
            raise TemplateMissing(f"template '{text}' not found", reference.full_name)
        return template

    def resolve(self, owner: str, text: str) -> Tagged:
        """Find the build that `text` names, by a tag or by the id of a tagged build."""
        template, reference = self.get(owner, text), Reference.parse(text)
        wanted = reference.tag or DEFAULT_TAG
        if wanted in template.builds:
            return Tagged(template, wanted)
        for tag, build in template.builds.items():
            if build.id == wanted:
                return Tagged(template, tag)
        if not template.builds:
            raise NotFound(f"template '{reference.name}' is still being built for the first time")
        raise NotFound(f"tag '{wanted}' does not exist for template '{reference.name}'")

    def templates(self, owner: str) -> list[Template]:
        return self._templates.owned_by(owner)

    def snapshots(self, owner: str) -> list[Tagged]:
        return [
            Tagged(template, tag)
            for template in self.templates(owner)
            for tag, build in template.builds.items()
            if build.source_sandbox
        ]

    def current(self, template_id: str, build_id: str) -> Build | None:
        """Return a build's current record, or None if it has lost all its tags."""
        template = self._templates.rows.get(template_id)
        builds = template.builds.values() if template else ()
        return next((build for build in builds if build.id == build_id), None)

    @contextlib.contextmanager
    def using(self, source: Tagged) -> Iterator[None]:
        """Keep a template from deletion until what is made from it is recorded."""
        self._in_use[source.template.id] += 1
        if self._seemingly_unused == source.template.id:
            self._seemingly_unused = None
        try:
            with self._store.pinned(source.build.checkpoint_id, *source.build.booted.values()):
                yield
        finally:
            self._in_use -= collections.Counter([source.template.id])

    def check_name(self, owner: str, name: str) -> Reference:
        """Check that `owner` may give this name to a template or a snapshot, and parse it."""
        reference = Reference.parse(name)
        if reference.owner not in (None, owner):
            raise InvalidRequest(f"a name cannot begin with another team's: '{name}'")
        if existing := self.find(owner, reference):
            _require_changeable(existing)
        checked_tags([reference.tag] if reference.tag else [])
        return reference

    async def add(self, owner: str, name: str | None, builds: Mapping[str, Build]) -> Template:
        """Point tags at builds, in the template with this name or id, or in a new one."""

        async def work() -> Template:
            template = self.find(owner, Reference(None, name, None)) if name else None
            if template and template.owner != owner:  # Installed since the name was checked.
                _require_changeable(template)
            template = template or Template(
                id=new_id(), owner=owner, name=name, created_at=time.time(), builds={}
            )
            return await self._put(template, {**template.builds, **builds})

        await self._publish(*builds.values())
        return await self._change(work)

    async def update_booted(
        self, template_id: str, build_id: str, change: Callable[[dict[str, str]], dict[str, str]]
    ) -> None:
        """The caller has published any checkpoint that `change` adds."""

        async def work() -> None:
            if template := self._templates.rows.get(template_id):
                builds = {
                    tag: replace(each, booted=change(each.booted)) if each.id == build_id else each
                    for tag, each in template.builds.items()
                }
                await self._put(template, builds)

        await self._change(work)

    async def assign_tags(self, owner: str, target: str, tags: Sequence[str]) -> Build:
        async def work() -> Build:
            source = self.resolve(owner, target)
            _require_changeable(source.template)
            moved = dict.fromkeys(tags, replace(source.build, tagged_at=time.time()))
            await self._put(source.template, {**source.template.builds, **moved})
            return source.build

        return await self._tasks.complete(self._change(work))

    async def remove_tags(self, owner: str, text: str, tags: Sequence[str]) -> None:
        async def work() -> None:
            template = self.get(owner, text)
            _require_changeable(template)
            kept = {tag: each for tag, each in template.builds.items() if tag not in tags}
            if DEFAULT_TAG in tags:
                raise InvalidRequest(f"the '{DEFAULT_TAG}' tag cannot be removed")
            await self._put(template, kept)

        await self._tasks.complete(self._change(work))

    async def delete(self, owner: str, text: str, only_if: Callable[[Template], bool]) -> None:
        """Delete an unused template. `only_if` is called last, and can still prevent that."""

        async def work() -> None:
            template = self.find(owner, Reference.parse(text)) or self.get(owner, text)
            _require_changeable(template)
            if await self._is_used(template):
                raise InvalidRequest(
                    f"cannot delete '{text}': running or paused sandboxes are based on it"
                )
            if not only_if(self._templates.rows.get(template.id, template)):
                return
            self._deleting.add(template.id)
            try:
                await self._templates.delete(template.id)
            finally:
                self._deleting.discard(template.id)
            self._collect_garbage()

        await self._change(work)

    async def share(self, template: Template, tag: str, build: Build) -> Template:
        async def work() -> Template:
            current = self._templates.rows.get(template.id, template)
            tagged = replace(build, tagged_at=time.time())
            return await self._put(current, {**current.builds, tag: tagged})

        await self._publish(build)
        return await self._change(work)

    async def unshare(self, reference: Reference) -> None:
        """Remove a shared template, or only one of its tags if the reference has a tag."""

        async def work() -> None:
            template = self.shared(reference)
            if template is None or reference.tag not in (None, *template.builds):
                raise NotFound("no template is published under that name")
            kept = {tag: each for tag, each in template.builds.items() if tag != reference.tag}
            if reference.tag and kept:
                await self._put(template, kept)
            else:
                await self._templates.delete(template.id)
                self._collect_garbage()

        await self._change(work)

    async def _change(self, work: Callable[[], Awaitable[_T]]) -> _T:
        async with self._changing:
            return await self._templates.change(work)

    async def _publish(self, *builds: Build) -> None:
        """Let every node start these builds, before a record says that they can."""
        for build in builds:
            await self._store.publish(build.checkpoint_id, *build.booted.values())

    def _named(self, name: str, *owners: str) -> Template | None:
        """Find a template by its id, or by its name with the first of these owners that has it."""
        for key in (name, *(self._ids.get((owner, name), "") for owner in owners)):
            template = self._templates.rows.get(key)
            if template and template.owner in owners and key not in self._deleting:
                return template
        return None

    def _on_change(self, old: Template | None, new: Template | None) -> None:
        if old:
            self._ids.pop((old.owner, old.name), None)
        if new:
            self._ids[new.owner, new.name] = new.id

    async def _is_used(self, template: Template) -> bool:
        self._seemingly_unused = None if self._in_use[template.id] else template.id
        query = SandboxQuery(template_id=template.id)
        sandboxes = await self._tables.repository.page(template.owner, query, None, 1)
        return bool(sandboxes) or self._seemingly_unused is None  # A create began meanwhile.

    async def _put(self, template: Template, builds: dict[str, Build]) -> Template:
        if len(builds) > MAX_TAGS:
            raise InvalidRequest(f"a template can have at most {MAX_TAGS} tags")
        old, template = template, replace(template, builds=builds)
        current = set(template.current_tags)
        past = [*old.past_tags, *(each for each in old.current_tags if each not in current)]
        past = [each for each in past if each.tag in builds][-MAX_PAST_TAGS:]
        template = replace(template, past_tags=past)
        await self._templates.put(template)
        self._collect_garbage()
        return template


def checked_tags(tags: Sequence[str]) -> list[str]:
    if len(tags) > MAX_TAGS:
        raise InvalidRequest(f"a template can have at most {MAX_TAGS} tags")
    for tag in tags:
        if not re.fullmatch(_TAG, tag, re.ASCII | re.IGNORECASE) or _UUID.fullmatch(tag.lower()):
            raise InvalidRequest(
                f"invalid tag {tag[:200]!r}: use at most 128 letters, digits, dots, dashes and "
                "underscores, and not a UUID"
            )
    return list(dict.fromkeys(tag.lower() for tag in tags))


def _require_changeable(template: Template) -> None:
    if template.owner == BUILT_IN:
        raise InvalidRequest(f"'{template.name}' is a built-in template, which cannot be changed")
    if template.owner == SHARED:
        raise InvalidRequest(f"'{template.name}' is shared, and only the operator can change it")
