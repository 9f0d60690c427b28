"""The filesystem under the store, which should be able to clone files."""

import fcntl
import logging
import os
import shutil
import tempfile
from pathlib import Path

from engine.errors import HostError
from engine.host import syscalls, tools

FICLONE = 0x40049409
_EXT4, _XFS, _ZFS = 0xEF53, 0x58465342, 0x2FC12FC1
_log = logging.getLogger(__name__)


class Volume:
    """Provides the store's filesystem.

    That is the data directory's own filesystem if it is suitable, or else an XFS image inside it.
    """

    def __init__(self, data_dir: Path, size_mib: int | None) -> None:
        self.root = data_dir / "store"
        self.image = data_dir / "store.img"
        self._size_mib = size_mib

    def attach(self) -> None:
        self.root.mkdir(mode=0o700, exist_ok=True)
        if self.image.exists():
            if not self.root.is_mount():  # It stays mounted while VMs outlive a server.
                self._mount()
            return
        if any(self.root.iterdir()):
            if _forbids_jails(self.root):
                _log.warning(
                    "%s is mounted nodev or noexec, which stops Firecracker; "
                    "remount it, or start with an empty data directory",
                    self.root,
                )
            return
        if self._size_mib is None and _is_fit(self.root):
            return
        try:
            self._make_image()
            self._mount()
        except HostError as error:
            self.image.unlink(missing_ok=True)
            _log.warning("No copy-on-write store, so every sandbox copies its disk: %s", error)

    def detach(self) -> None:
        if self.image.exists():
            tools.run(["umount", self.root])

    def can_preallocate(self) -> bool:
        """Return whether the store is an image for which the host can set blocks aside.

        A copy-on-write host filesystem cannot: it needs new blocks for a write even after
        preallocating.
        """
        return self.image.exists() and syscalls.filesystem_magic(self.image) in (_EXT4, _XFS)

    def free_bytes(self) -> int:
        # A sparse image is also limited by the filesystem that holds it.
        holder = self.root.parent if self.image.exists() else self.root
        return min(shutil.disk_usage(self.root).free, shutil.disk_usage(holder).free)

    def _make_image(self) -> None:
        # Leave some room on the host: XFS survives filling up, but not a failing device.
        size_mib = self._size_mib or shutil.disk_usage(self.root).free * 9 // 10 // 2**20
        draft = self.image.with_suffix(".new")
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.truncate(size_mib * 2**20)
        try:
            options = ["-m", "reflink=1,rmapbt=0", "-s", "size=4096", "-l", "size=64m"]
            tools.run(["mkfs.xfs", "-q", *options, draft])
            draft.rename(self.image)
        finally:
            draft.unlink(missing_ok=True)

    def _mount(self) -> None:
        # nouuid lets a restored backup be mounted beside its original.
        options = "loop,noatime,nosuid,nouuid"
        if not self.can_preallocate():  # A discard would give back blocks that were set aside.
            options += ",discard"
        tools.run(["mount", "-t", "xfs", "-o", options, self.image, self.root])
        self.root.chmod(0o700)
        number = self.root.stat().st_dev
        device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve().name
        try:
            tools.run(["losetup", "--direct-io=on", f"/dev/{device}"])
        except HostError as error:
            _log.warning("The store's pages will be cached twice: %s", error)


def _is_fit(directory: Path) -> bool:
    # ZFS clones blocks, but refuses to for a file that was written in the last seconds.
    on_zfs = syscalls.filesystem_magic(directory) == _ZFS
    return not on_zfs and not _forbids_jails(directory) and _can_reflink(directory)


def _forbids_jails(directory: Path) -> bool:
    """Return whether `directory` is mounted nodev or noexec.

    Either stops the jailer, which puts its device nodes and the VMM's program into the store.
    """
    return bool(os.statvfs(directory).f_flag & (os.ST_NODEV | os.ST_NOEXEC))


def _can_reflink(directory: Path) -> bool:
    with (
        tempfile.TemporaryFile(dir=directory) as source,
        tempfile.TemporaryFile(dir=directory) as to,
    ):
        try:
            fcntl.ioctl(to, FICLONE, source.fileno())
        except OSError:
            return False
        return True
