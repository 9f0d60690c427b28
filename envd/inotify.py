"""Changes under one directory, from inotify."""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import Literal

from envd import accounts, entries, wire
from envd.errors import Refusal, printable
from envd.libc import checked, libc

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _OVERFLOW, _IGNORED, _ONLYDIR, _ISDIR = 0x400, 0x4000, 0x8000, 1 << 24, 1 << 30
_Kind = Literal["create", "write", "remove", "rename", "chmod"]
_KINDS: dict[int, _Kind] = {
    _CREATE: "create",
    _MOVED_TO: "create",
    _MODIFY: "write",
    _ATTRIB: "chmod",
    _MOVED_FROM: "rename",
    _DELETE: "remove",
    _DELETE_SELF: "remove",
}
_EVENT = struct.Struct("iIII")
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "fuse")


class DirectoryWatch:
    def __init__(self, options: wire.WatchOptions) -> None:
        self._options = options
        self._root = accounts.find(options.user).resolve(options.path)
        entries.require_directory(self._root)
        if not options.allow_network_mounts and _is_network_mount(self._root):
            raise Refusal("invalid_argument", f"cannot watch a network filesystem: {self._root}")
        self._directories: dict[int, str] = {}
        self._found_by_scan: set[str] = set()
        self.fd = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        try:
            self._add("")
            if options.recursive:
                self._add_below("")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self.fd)

    def read(self) -> list[wire.Change]:
        """Return what has happened so far, without waiting."""
        changes: list[wire.Change] = []
        for _ in range(64):  # Bounded, as the changes may never stop.
            try:
                data = os.read(self.fd, 65536)
            except BlockingIOError:
                self._found_by_scan.clear()
                break
            offset = 0
            while offset < len(data):
                descriptor, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
                changes += self._interpret(descriptor, mask, name)
        return changes

    def _interpret(self, descriptor: int, mask: int, name: str) -> Iterator[wire.Change]:
        if mask & _OVERFLOW:
            raise Refusal("resource_exhausted", "changes came too fast, and some were lost")
        if mask & _IGNORED:
            self._directories.pop(descriptor, None)
        directory, kind = self._directories.get(descriptor), _KINDS.get(mask & ~_ISDIR)
        # A subdirectory's own events are also reported by its parent.
        if directory is None or kind is None or (directory and not name):
            return
        name = os.path.join(directory, name) or "."
        if kind in ("create", "remove", "rename") and name in self._found_by_scan:
            self._found_by_scan.remove(name)
            if kind == "create":
                return
        yield self._change(name, kind)
        if not (self._options.recursive and mask & _ISDIR):
            return
        if kind == "rename":
            self._drop(name)
        elif kind == "create":
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._add(name)
                # Entries made in the new directory before its watch began raised no event.
                found = self._add_below(name)
                if mask & _CREATE:
                    self._found_by_scan.update(found)
                    yield from (self._change(each, "create") for each in found)

    def _change(self, name: str, kind: _Kind) -> wire.Change:
        entry = None
        if self._options.include_entry and kind in ("create", "write", "chmod"):
            with contextlib.suppress(OSError):
                entry = entries.describe(os.path.normpath(os.path.join(self._root, name)))
        return wire.Change(printable(name), kind, entry)

    def _add(self, name: str) -> None:
        path = os.path.join(self._root, name)
        descriptor = libc.inotify_add_watch(self.fd, os.fsencode(path), sum(_KINDS) | _ONLYDIR)
        self._directories[checked(descriptor, path)] = name

    def _add_below(self, top: str) -> list[str]:
        """Watch every directory below `top`, and return the names of all the entries found."""
        found, pending = [], [top]
        while pending:
            directory = pending.pop()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if directory != top:
                    self._add(directory)
                for child in list(os.scandir(os.path.join(self._root, directory))):
                    found.append(os.path.join(directory, child.name))
                    if child.is_dir(follow_symlinks=False):
                        pending.append(found[-1])
        return found

    def _drop(self, top: str) -> None:
        for descriptor, name in list(self._directories.items()):
            if name == top or name.startswith(top + "/"):
                libc.inotify_rm_watch(self.fd, descriptor)
                del self._directories[descriptor]


def _is_network_mount(path: str) -> bool:
    device = os.stat(path).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(
            line.split()[2] == number and line.partition(" - ")[2].startswith(_NETWORK_FILESYSTEMS)
            for line in mounts
        )
