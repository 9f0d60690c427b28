"""The directory of immutable checkpoints."""

import asyncio
import collections
import contextlib
import hmac
import logging
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import msgspec

from engine.errors import CheckpointUnusable
from engine.host.volume import Volume
from engine.records import SHARED, Shape
from engine.store import files
from engine.store.manifest import DISK, FORMAT_VERSION, MANIFEST, Checkpoint, Manifest, Platform
from engine.store.seals import Seal, SealedFile, check_file, seal_file
from engine.store.space import Space
from engine.util.failpoints import failpoint

_MAX_KNOWN = 32
_log = logging.getLogger(__name__)


class _Envelope(msgspec.Struct):
    format: int
    signature: str = ""
    manifest: msgspec.Raw = msgspec.Raw(b"null")


class CheckpointStore:
    def __init__(self, volume: Volume, key: bytes, space: Space | None = None) -> None:
        self.space, self._key = space or Space(volume), key
        self._root = volume.root / "checkpoints"
        self._root.mkdir(mode=0o700, exist_ok=True)
        self._pins: collections.Counter[str] = collections.Counter()
        # Checkpoints that have lost a record or a pin, and so may have become garbage.
        self.released: set[str] = set()
        self._known: dict[tuple[str, str], tuple[Checkpoint, object]] = {}

    def ids(self) -> set[str]:
        return set(self.each_id())

    def has(self, checkpoint_id: str) -> bool:
        return (self._root / checkpoint_id / MANIFEST).exists()

    def each_id(self) -> Iterator[str]:
        """Yield the ids without holding them all. This call blocks."""
        with os.scandir(self._root) as entries:
            yield from (each.name for each in entries)

    def free_mib(self) -> int:
        return self.space.free_mib()

    def manifest(self, checkpoint_id: str) -> Manifest:
        """Read a checkpoint's manifest, without checking its files. This call blocks."""
        try:
            return self._read_manifest(self._root / checkpoint_id / MANIFEST)
        except ValueError as error:
            raise CheckpointUnusable(f"checkpoint {checkpoint_id}: {error}") from None

    @contextlib.contextmanager
    def pinned(self, *checkpoint_ids: str) -> Iterator[None]:
        """Keep checkpoints from collection while no record may be naming them."""
        self._pins.update(checkpoint_ids)
        try:
            yield
        finally:
            self._pins -= collections.Counter(checkpoint_ids)
            self.released.update(checkpoint_ids)

    def is_pinned(self, checkpoint_id: str) -> bool:
        return checkpoint_id in self._pins

    def reserved(self, mib: int) -> contextlib.AbstractContextManager[None]:
        return self.space.promised(mib, use_reserve=True)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a new checkpoint's directory. It is garbage unless a record names it by the end."""
        directory = self._root / secrets.token_hex(10)
        with self.pinned(directory.name):
            directory.mkdir(mode=0o700)
            yield directory

    async def finish(
        self,
        draft: Path,
        *,
        owner: str,
        shape: Shape,
        platform: Platform | None = None,
        parent: Checkpoint | None = None,
        parts: Mapping[str, SealedFile] | None = None,
        template: bool = False,
    ) -> Checkpoint:
        """Seal the files in `draft`, and make the whole durable."""

        def seal_all() -> dict[str, Seal]:
            seals = {}
            for path in list(draft.iterdir()):
                inherits = parent and path.name in parent.manifest.files
                older = parent.file(path.name) if parent and inherits else None
                seals[path.name] = seal_file(path, older, has_room=self.space.is_ample)
            for name, part in (parts or {}).items():
                files.link(part.path, draft / name)
                seals[name] = part.seal
            return seals

        seals = await asyncio.to_thread(seal_all)
        await failpoint("checkpoint.sealed")
        parent_id = base = parent.id if parent else None
        if parent and not (template or parent.manifest.template):
            base = parent.manifest.base
        manifest = Manifest(
            FORMAT_VERSION, draft.name, owner, parent_id, shape, platform, seals, base, template
        )
        await asyncio.to_thread(self._write_manifest, manifest)
        await failpoint("checkpoint.published")
        return Checkpoint(draft, manifest)

    async def load(self, checkpoint_id: str, owner: str, *, disk_only: bool = False) -> Checkpoint:
        """Return a checkpoint whose files, or whose disk at least, are as they were sealed."""
        known = self._known.get((checkpoint_id, owner))
        if known and known[1] == _stamps(known[0]):
            return known[0]
        try:
            checkpoint = await asyncio.to_thread(self._load, checkpoint_id, owner, disk_only)
        except ValueError as error:
            raise CheckpointUnusable(
                f"checkpoint {checkpoint_id} cannot be used: {error}"
            ) from None
        if not disk_only:
            self._known[checkpoint_id, owner] = checkpoint, _stamps(checkpoint)
            if len(self._known) > _MAX_KNOWN:
                del self._known[next(iter(self._known))]
        return checkpoint

    async def publish(self, *checkpoint_ids: str) -> None:
        """Make checkpoints available to a cluster's other nodes. One machine has none."""

    def set_lineage(self, checkpoint_id: str, *, base: str | None, template: bool) -> None:
        """Fill in a manifest that was written without these fields. This call blocks."""
        manifest = self.manifest(checkpoint_id)
        if (manifest.base, manifest.template) != (base, template):
            self._write_manifest(msgspec.structs.replace(manifest, base=base, template=template))

    async def collect(self, referenced: Collection[str]) -> None:
        """Delete every checkpoint that is neither pinned nor among `referenced`."""
        await self.delete(self.ids().difference(referenced, self._pins))

    async def delete(self, checkpoint_ids: Collection[str]) -> None:
        for checkpoint_id in checkpoint_ids:
            await asyncio.to_thread(shutil.rmtree, self._root / checkpoint_id, ignore_errors=True)

    def derive(self, purpose: str) -> bytes:
        """Return 32 secret bytes, which stay the same for as long as the store lasts."""
        return hmac.digest(self._key, f"derived: {purpose}".encode(), "sha256")

    def _sign(self, body: bytes) -> str:
        return hmac.new(self._key, body, "sha256").hexdigest()

    def _encode(self, manifest: Manifest) -> bytes:
        body = msgspec.json.encode(manifest)
        return msgspec.json.encode(_Envelope(FORMAT_VERSION, self._sign(body), msgspec.Raw(body)))

    def _write_manifest(self, manifest: Manifest) -> None:
        files.write_durably(self._root / manifest.id / MANIFEST, self._encode(manifest))
        files.sync(self._root)

    def _load(self, checkpoint_id: str, owner: str | None, disk_only: bool) -> Checkpoint:
        """Raise ValueError with what is wrong. An `owner` of None accepts any."""
        directory = self._root / checkpoint_id
        manifest = self._read_manifest(directory / MANIFEST)
        is_allowed = owner is None or manifest.owner in (owner, "", SHARED)
        if manifest.id != checkpoint_id or not is_allowed:
            raise ValueError("its manifest belongs to another checkpoint or owner")
        seals = dict(manifest.files)
        for name in [DISK] if disk_only else manifest.files:
            try:
                seals[name] = check_file(directory / name, seals[name])
            except ValueError as error:
                advice = "" if name == DISK else "; its disk can still be booted"
                raise ValueError(f"its {name} file {error}{advice}") from None
        if seals != manifest.files:  # They were copied. New seals spare the next load the hashing.
            manifest = msgspec.structs.replace(manifest, files=seals)
            try:
                self._write_manifest(manifest)
            except OSError as error:
                _log.warning("Cannot update the manifest of %s: %s", checkpoint_id, error)
        return Checkpoint(directory, manifest)

    def _read_manifest(self, path: Path) -> Manifest:
        try:
            return self._decode(path.read_bytes())
        except FileNotFoundError:
            raise ValueError("its manifest is missing") from None

    def _decode(self, signed: bytes) -> Manifest:
        try:
            envelope = msgspec.json.decode(signed, type=_Envelope)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise ValueError("its manifest is damaged") from None
        if envelope.format != FORMAT_VERSION:
            raise ValueError(f"it has format {envelope.format}; this server reads {FORMAT_VERSION}")
        body = bytes(envelope.manifest)
        if not hmac.compare_digest(envelope.signature.encode(), self._sign(body).encode()):
            raise ValueError("its manifest was altered, or signed with another store.key")
        return msgspec.json.decode(body, type=Manifest)


def _stamps(checkpoint: Checkpoint) -> object:
    """Return a value that differs once any of the checkpoint's files has changed."""
    try:
        found = [
            os.stat(f"{checkpoint.directory}/{name}")
            for name in (MANIFEST, *checkpoint.manifest.files)
        ]
    except OSError:
        return object()
    return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]
