"""Puts an upload's files in their place."""

import os
import re
import shutil
from typing import IO

from envd import accounts, entries
from envd.build_tasks import Copy
from envd.builder import Failed, users
from envd.builder.archives import Unpacker, remove

_STAGING = "/.copying"  # On the root disk, so that files are moved and not written twice.


def copy(task: Copy, archive: IO[bytes]) -> None:
    user = accounts.find(task.user)
    owner = users.owner(task.owner) if task.owner else user
    destination = task.destination
    if task.workdir and not destination.startswith("~"):
        destination = os.path.join(task.workdir, destination)
    destination = user.resolve(destination)
    remove(_STAGING)
    os.mkdir(_STAGING)
    Unpacker(_STAGING, layered=False).unpack(archive)
    _own(_STAGING, owner, task.mode)
    source = _staged(task.source)
    if os.path.isdir(source) and not os.path.islink(source):
        entries.make_directories(destination, owner)
        _merge(source, destination)
    else:
        if task.destination.endswith("/") or os.path.isdir(destination):
            destination = os.path.join(destination, os.path.basename(source))
        entries.make_directories(os.path.dirname(destination), owner)
        _replace(source, destination)
    remove(_STAGING)


def _staged(source: str) -> str:
    """Return the staged path of `source`.

    For a glob, return the directory that holds its matches.
    """
    fixed = re.sub(r"[^/]*[*?\[{].*", "", source)
    for candidate in (source, fixed):
        path = _STAGING + os.path.normpath("/" + candidate.lstrip("/"))
        if os.path.lexists(path):
            return path
    raise Failed(f"the upload holds no {source!r}")


def _own(directory: str, owner: accounts.Account, mode: int | None) -> None:
    for entry in os.scandir(directory):
        os.lchown(entry.path, owner.uid, owner.gid)
        if mode is not None and not entry.is_symlink():
            os.chmod(entry.path, mode)
        if entry.is_dir(follow_symlinks=False):
            _own(entry.path, owner, mode)


def _merge(source: str, destination: str) -> None:
    for entry in list(os.scandir(source)):
        target = os.path.join(destination, entry.name)
        if entry.is_dir(follow_symlinks=False) and os.path.isdir(target):
            _merge(entry.path, target)
        else:
            _replace(entry.path, target)


def _replace(source: str, target: str) -> None:
    if os.path.isdir(target) and not os.path.islink(target):
        raise Failed(f"{target!r} is a directory, and a file cannot replace it")
    remove(target)
    shutil.move(source, target)
