"""One VM, from the directory that records the intent to make it until nothing of it is left."""

import asyncio
import contextlib
import errno
import os
import signal
from collections.abc import Mapping
from pathlib import Path

import msgspec

from engine.errors import HostError
from engine.failpoints import failpoint
from engine.guest.client import Guest
from engine.host.cgroups import Cgroup
from engine.host.enclosure import Enclosure
from engine.records import Shape
from engine.store import files
from engine.store.extents import read_extents, unshared_bytes
from engine.store.manifest import DISK, INITRAMFS, KERNEL, MEMORY, RUNTIME, Checkpoint, Platform
from engine.store.seals import Seal, SealedFile
from engine.vmm.selection import DRIVERS

_DESCRIPTION = "machine.json"


class Description(msgspec.Struct, frozen=True):
    """What a later server needs to adopt the VM. Add fields with defaults only."""

    uid: int
    shape: Shape
    platform: Platform
    disk_bytes: int
    parts: dict[str, Seal]


class Machine:
    def __init__(self, directory: Path, cgroup: Cgroup, description: Description) -> None:
        self.id, self.description = directory.name, description
        self._driver = DRIVERS[description.platform.vmm]
        self.enclosure = Enclosure(directory, self._driver.jail(directory), description.uid, cgroup)
        self.guest = Guest(lambda: self.enclosure.network.tcp_socket())
        # The checkpoint that the next one will share most of its blocks with.
        self.parent: Checkpoint | None = None
        # Holds the memory as of the last save. Trusted only while `_base_is_current`.
        self._base = directory / "base-memory"
        self._base_is_current = False
        self.parked = False

    @classmethod
    def adopt(cls, directory: Path, cgroup: Cgroup) -> "Machine | None":
        try:
            description = msgspec.json.decode(
                (directory / _DESCRIPTION).read_bytes(), type=Description
            )
        except (FileNotFoundError, msgspec.MsgspecError):
            return None
        machine = cls(directory, cgroup, description)
        return machine if machine.enclosure.adopt() else None

    @property
    def parts(self) -> dict[str, SealedFile]:
        directory = self.enclosure.directory / "parts"
        return {
            name: SealedFile(directory / name, seal)
            for name, seal in self.description.parts.items()
        }

    async def prepare(
        self, source: Checkpoint, parts: Mapping[str, SealedFile], *, cold: bool
    ) -> None:
        def both() -> None:
            self.enclose()
            self.furnish(source, parts, cold=cold)

        self.enclosure.directory.mkdir(mode=0o700)
        await failpoint("start.recorded")
        await asyncio.to_thread(both)
        await failpoint("start.furnished")

    def enclose(self) -> None:
        """Blocks."""
        shape = self.description.shape
        # One CPU more for the VMM's own threads.
        self.enclosure.build(shape.vcpus + 1, shape.memory_mib + self._driver.overhead_mib)

    def furnish(self, source: Checkpoint, parts: Mapping[str, SealedFile], *, cold: bool) -> None:
        """Blocks."""
        directory, jail = self.enclosure.directory, self.enclosure.jail
        (directory / _DESCRIPTION).write_bytes(msgspec.json.encode(self.description))
        (directory / "parts").mkdir()
        for name, part in parts.items():
            files.link(part.path, directory / "parts" / name)
        for name in (KERNEL, INITRAMFS, RUNTIME) if cold else (RUNTIME,):
            files.link(parts[name].path, jail / name)
        files.clone(source.file(DISK).path, jail / DISK, self.description.uid)
        if cold:
            files.make_empty(self._base, self.description.shape.memory_mib * 2**20)
        else:
            files.link(source.file(MEMORY).path, self._base)

    async def launch(self, source: Checkpoint, *, cold: bool) -> None:
        if cold:
            await self._driver.boot(self.enclosure, self.description.shape)
        else:
            await self._driver.restore(self.enclosure, source)
        self.parent, self._base_is_current = source, True
        await failpoint("start.launched")

    async def freeze(self) -> None:
        await self._driver.freeze(self.enclosure)

    async def thaw(self) -> None:
        await self._driver.thaw(self.enclosure)

    async def park(self) -> None:
        """Freeze it so that it uses no CPU at all. Only `unpark` and its end may follow."""
        await self.freeze()
        self.parked = True
        if self._driver.polls_when_frozen:
            self.enclosure.kill(signal.SIGSTOP)

    async def unpark(self) -> None:
        self.parked = False
        if self._driver.polls_when_frozen:
            self.enclosure.kill(signal.SIGCONT)
        await self.thaw()

    async def capture(self, draft: Path, *, memory: bool) -> None:
        """Copy the frozen VM into `draft`."""
        if memory:
            base = self._base if self._base_is_current else None
            # A save makes the VMM forget what is dirty, so from here only a new base will do.
            self._base_is_current = False
            await self._driver.save(self.enclosure, self.description.shape, base, draft)
            await failpoint("checkpoint.memory")
        await asyncio.to_thread(self._copy_disk, draft)
        await failpoint("checkpoint.disk")

    async def rebase(self, checkpoint: Checkpoint) -> None:
        """Make the next checkpoint build on one that was just taken."""

        def relink() -> None:
            self._base.unlink(missing_ok=True)
            files.link(checkpoint.file(MEMORY).path, self._base)

        self.parent = checkpoint
        if checkpoint.has_memory:
            with contextlib.suppress(OSError):  # The next save is then a full one.
                await asyncio.to_thread(relink)
                self._base_is_current = True

    def written_bytes(self) -> int:
        """How much of its disk differs from its last checkpoint's. Blocks."""
        size = self.description.disk_bytes
        with contextlib.suppress(OSError, HostError), contextlib.ExitStack() as stack:
            fd = self.enclosure.open_output(DISK, range(size, size + 1))
            stack.callback(os.close, fd)
            own = read_extents(fd) or []
            shared = None
            if self.parent:
                shared = read_extents(
                    stack.enter_context(self.parent.file(DISK).path.open()).fileno()
                )
            return unshared_bytes(own, shared or [])
        return 0

    def _copy_disk(self, draft: Path) -> None:
        size = self.description.disk_bytes
        with open(self.enclosure.open_output(DISK, range(size, size + 1)), "rb") as disk:
            files.clone(disk.fileno(), draft / DISK)


def is_out_of_space(error: BaseException) -> bool:
    """VMMs report it only in words."""
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return full or "No space left on device" in str(error)
