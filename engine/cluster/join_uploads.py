"""Uploads a joining machine's checkpoints, each as a difference from a template if it can be."""

import asyncio
import logging

from engine.cluster.archive import Archive, SharedStore
from engine.cluster.node.peers import platform_key
from engine.errors import CheckpointUnusable
from engine.host.volume import Volume
from engine.records import BUILT_IN
from engine.store.manifest import DISK, Manifest
from engine.store.space import Space
from engine.store.tables import Tables

_log = logging.getLogger(__name__)


async def upload_all(archive: Archive, tables: Tables, volume: Volume, key: bytes) -> None:
    store = _JoiningStore(volume, key, archive)
    templates = tables.templates.rows.values()
    # Each once, whatever its tags, and those that others are differences from first.
    builds = sorted(
        {(b.id, each.id): (b, each) for each in templates for b in each.builds.values()}.values(),
        key=lambda two: (bool(two[0].source_sandbox), two[1].owner != BUILT_IN, two[0].created_at),
    )
    try:
        _log.info("Uploading %d templates and snapshots", len(builds))
        for build, template in builds:
            source = tables.sandboxes.get(build.source_sandbox or "")
            await store.add(build.checkpoint_id, source.template_id if source else "")
            for booted in build.booted.values():
                await store.add(booted, template.id, booted_from=build.checkpoint_id)
        _log.info("Uploading %d sandboxes", len(tables.sandboxes))
        for record in tables.sandboxes.values():
            await store.add(record.checkpoint_id, record.template_id)
    finally:
        await store.close()


class _JoiningStore(SharedStore):
    def __init__(self, volume: Volume, key: bytes, archive: Archive) -> None:
        super().__init__(volume, key, Space(volume), archive, "")
        self._booted: dict[str, tuple[Manifest, str]] = {}  # Each with its template's id.

    async def add(
        self, checkpoint_id: str, template_id: str, booted_from: str | None = None
    ) -> None:
        """Upload a checkpoint. An earlier release wrote no base into its manifest."""
        try:
            manifest = await asyncio.to_thread(self.manifest, checkpoint_id)
            if not (manifest.base and self.has(manifest.base)):
                base = booted_from or self._likeliest_base(manifest, template_id)
                await asyncio.to_thread(
                    self.set_lineage, checkpoint_id, base=base, template=bool(booted_from)
                )
            if manifest.platform:  # It may be from before an upgrade of the host.
                self._platform = platform_key(manifest.platform)
            await self.publish(checkpoint_id)
        except CheckpointUnusable as error:
            _log.error("A damaged checkpoint is left out: %s", error)
            return
        if booted_from:
            self._booted[checkpoint_id] = manifest, template_id

    def _likeliest_base(self, manifest: Manifest, template_id: str) -> str | None:
        """A difference from any base is correct, and a wrong guess only makes it larger."""

        def likeness(checkpoint_id: str) -> tuple[bool, ...]:
            other, its_template = self._booted[checkpoint_id]
            return (
                other.id == manifest.parent,
                its_template == template_id,
                other.files[DISK].size == manifest.files[DISK].size,
                other.shape == manifest.shape,
                other.owner == BUILT_IN,
            )

        usable = (
            key
            for key, (other, its_template) in self._booted.items()
            if other.owner in (manifest.owner, BUILT_IN) or its_template == template_id
        )
        return max(usable, key=likeness, default=None) if manifest.parent else None
