"""Users and groups, read from the guest's own files.

The `pwd` module would load the root filesystem's name-service plugins into our C library.
"""

import functools
import os
from typing import NamedTuple

from envd import identity
from envd.errors import Refusal


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str

    def groups(self) -> list[int]:
        joined = _memberships(_version("/etc/group")).get(self.name, [])
        return sorted({self.gid, *joined})

    def resolve(self, path: str) -> str:
        """Make `path` absolute, with `~` and relative paths starting at this user's home."""
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        elif path.startswith("~"):
            raise Refusal("invalid_argument", f"cannot expand another user's home in '{path}'")
        return "/" + os.path.normpath(os.path.join(self.home, path)).lstrip("/")


def find(name: str) -> Account:
    name = name or identity.current().user
    for row in rows("/etc/passwd"):
        if row[0] == name and len(row) >= 6 and row[3].isdecimal():
            return Account(name, int(row[2]), int(row[3]), row[5] or "/")
    if name == "root":
        return Account("root", 0, 0, "/root")
    raise Refusal("unauthenticated", f"invalid username: '{name}'")


def user_name(uid: int) -> str:
    return _name("/etc/passwd", uid)


def group_name(gid: int) -> str:
    return _name("/etc/group", gid)


def _name(path: str, number: int) -> str:
    text = str(number)
    return next((row[0] for row in rows(path) if row[2] == text), text)


def rows(path: str) -> list[list[str]]:
    return _parse(path, _version(path))


def _version(path: str) -> object:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=1)
def _memberships(version: object) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for row in _parse("/etc/group", version):
        for member in row[3].split(","):
            found.setdefault(member, []).append(int(row[2]))
    return found


@functools.lru_cache(maxsize=4)
def _parse(path: str, version: object) -> list[list[str]]:
    if version is None:
        return []
    with open(path, errors="replace") as file:
        fields = [line.rstrip("\n").split(":") for line in file]
    return [row for row in fields if len(row) >= 4 and row[2].isdecimal()]
