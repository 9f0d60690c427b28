"""Unpacks tar archives. A chroot, and not a check of each path, keeps them in their directory."""

import contextlib
import gzip
import io
import os
import shutil
import stat
import sys
import tarfile
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any, Self, cast

from envd.build_tasks import MAX_DEPTH, MAX_ENTRIES, MAX_UNPACKED_BYTES
from envd.builder import Failed

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1024 * 1024
_MAX_HEADER_BYTES = _MAX_PADDING_BYTES = _CHUNK
_LONG_HEADERS = (b"x", b"X", b"g", b"L", b"K")
_NODES = {
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_ATTRIBUTE = "SCHILY.xattr."


class _Damaged(Exception):
    pass


class _Header(tarfile.TarInfo):
    """A stricter tar header, which rejects damaged and oversized headers.

    tarfile would mistake a bad header for the archive's end, and read a long one into memory whole.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # Some image builders leave out the zeros that should end an archive.
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise _Damaged(error) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _LONG_HEADERS and self.size > _MAX_HEADER_BYTES):
            raise _Damaged(f"a header claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class Unpacker:
    """Unpacks archives into `root`, within limits on their total size and number of entries.

    `layered` archives are an image's layers: they keep owners, and may hold whiteouts and devices.

    The directories named in `reserved` are never removed or replaced.
    """

    def __init__(self, root: str, *, layered: bool, reserved: Collection[str] = ()) -> None:
        self._root, self._layered, self._reserved = root, layered, reserved
        self._bytes = self._entries = 0
        self._written: set[str] = set()

    def unpack(self, source: IO[bytes]) -> None:
        gzipped = cast(io.BufferedReader, source).peek(2)[:2] == _GZIP_MAGIC
        stream = gzip.GzipFile(fileobj=source) if gzipped else source
        self._written = set()
        try:
            with (
                _confined(self._root),
                tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header) as archive,
            ):
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    self._apply(archive, member, self._admit(member))
            # gzip's checksum comes last.
            if len(stream.read(_MAX_PADDING_BYTES)) == _MAX_PADDING_BYTES:
                raise _Damaged("it goes on after its end")
        except (
            _Damaged,
            tarfile.TarError,
            gzip.BadGzipFile,
            zlib.error,
            EOFError,
            ValueError,
            IndexError,
            OverflowError,
            RecursionError,
        ) as error:
            raise Failed(f"the archive is damaged: {error}") from None

    def _admit(self, member: tarfile.TarInfo) -> str:
        """Check an entry against the limits before its content is read, and return its path."""
        if member.size < 0:
            raise _Damaged(f"{member.name[:200]!r} has a negative size")
        self._bytes += member.size
        self._entries += 1
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        if self._bytes > MAX_UNPACKED_BYTES:
            raise Failed(f"it unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**30} GiB")
        if self._entries > MAX_ENTRIES:
            raise Failed(f"it has over the limit of {MAX_ENTRIES} entries")
        if len(parts) > MAX_DEPTH:
            raise Failed(f"{member.name[:200]!r} is over the limit of {MAX_DEPTH} levels deep")
        if ".." in parts:
            raise Failed(f"the entry {member.name[:200]!r} leads out of the archive")
        return "/" + "/".join(parts)

    def _apply(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        parent, name = os.path.split(path)
        if self._layered and name.startswith(_WHITEOUT):
            hidden = name.removeprefix(_WHITEOUT)
            if hidden in ("", ".", ".."):
                raise _Damaged(f"{path!r} hides no file")
            self._hide(parent if name == _OPAQUE else os.path.join(parent, hidden), name == _OPAQUE)
            return
        if path == "/" or (path in self._reserved and not member.isdir()):
            return
        if parent not in self._written:
            os.makedirs(parent, exist_ok=True)
        self._create(archive, member, path)
        if not member.islnk():
            self._describe(member, path)
        while path not in self._written:
            self._written.add(path)
            path = os.path.dirname(path)

    def _hide(self, path: str, only_inside: bool) -> None:
        """Apply a whiteout: remove what earlier layers put at `path`."""
        if not (only_inside or path in self._written or path in self._reserved):
            remove(path)
        elif _is_directory(path):
            for name in os.listdir(path):
                self._hide(os.path.join(path, name), only_inside=False)

    def _create(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        if member.isdir() and _is_directory(path):
            return
        remove(path)
        if member.isdir():
            os.mkdir(path)
        elif member.issym():
            os.symlink(member.linkname, path)
        elif member.islnk():
            try:
                os.link(member.linkname, path, follow_symlinks=False)
            except FileNotFoundError:
                raise Failed(f"{path!r} is a hard link to a file outside the archive") from None
        elif member.type in _NODES:
            if not (self._layered or member.isfifo()):
                raise Failed(f"{path!r} is a device, which cannot be copied")
            os.mknod(path, _NODES[member.type], os.makedev(member.devmajor, member.devminor))
        else:
            with open(path, "xb") as file:
                if member.size and (content := archive.extractfile(member)):
                    shutil.copyfileobj(content, file, _CHUNK)

    def _describe(self, member: tarfile.TarInfo, path: str) -> None:
        # The owner is set first, since chown clears set-id bits and capabilities.
        if self._layered:
            os.lchown(path, member.uid, member.gid)
        if not member.issym():
            os.chmod(path, member.mode & 0o7777)
        os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)
        for key, value in member.pax_headers.items():
            if self._layered and key.startswith(_ATTRIBUTE):
                # The attribute may be specific to another filesystem.
                with contextlib.suppress(OSError):
                    name = key.removeprefix(_ATTRIBUTE)
                    os.setxattr(path, name, os.fsencode(value), follow_symlinks=False)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        try:
            os.unlink(path)
        except IsADirectoryError:
            shutil.rmtree(path)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


@contextlib.contextmanager
def _confined(root: str) -> Iterator[None]:
    outside, finders = os.open("/", os.O_RDONLY), sys.meta_path
    os.chroot(root)
    os.chdir("/")
    sys.meta_path = []  # An import would now run the archive's code.
    try:
        yield
    finally:
        sys.meta_path = finders
        os.fchdir(outside)
        os.chroot(".")
        os.close(outside)
