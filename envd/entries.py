"""Operations on directory entries."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterator

from envd import accounts, wire
from envd.connection import Connection
from envd.errors import Refusal, printable

BATCH = 64  # Few enough to fit a frame, even with long paths and full attributes.


def describe(path: str) -> wire.Entry:
    status = target = os.lstat(path)
    link_target = None
    if stat.S_ISLNK(status.st_mode):
        try:
            target, link_target = os.stat(path), os.path.realpath(path)
        except OSError:
            link_target = path
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
    return wire.Entry(
        path=printable(path),
        kind=kinds.get(stat.S_IFMT(target.st_mode), "other"),
        size=status.st_size,
        mode=target.st_mode,
        link_mode=status.st_mode,
        owner=accounts.user_name(status.st_uid),
        group=accounts.group_name(status.st_gid),
        modified_ns=max(-(2**63), min(status.st_mtime_ns, 2**63 - 1)),
        link_target=link_target and printable(link_target),
        attributes=_attributes(path),
    )


def make_directories(path: str, account: accounts.Account) -> None:
    """Create `path` and its missing parents, owned by `account`. Concurrent calls are safe."""
    missing = []
    while not os.path.isdir(path):
        missing.append(path)
        path = os.path.dirname(path)
    for directory in reversed(missing):
        try:
            os.mkdir(directory, 0o755)
        except FileExistsError:
            if not os.path.isdir(directory):
                raise Refusal("invalid_argument", f"path is not a directory: {directory}") from None
        else:
            os.chown(directory, account.uid, account.gid)


def require_directory(path: str) -> None:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise Refusal("invalid_argument", f"path is not a directory: {path}")


def get_entry(request: wire.Stat, _connection: Connection) -> wire.Entry:
    path = accounts.find(request.user).resolve(request.path)
    try:
        return describe(path)
    except NotADirectoryError:
        raise Refusal("not_found", f"no such file or directory: {path}") from None


def make_dir(request: wire.MakeDir, _connection: Connection) -> wire.Entry:
    account = accounts.find(request.user)
    path = account.resolve(request.path)
    if os.path.isdir(path):
        raise Refusal("already_exists", f"directory already exists: {path}")
    make_directories(path, account)
    return describe(path)


def move(request: wire.Move, _connection: Connection) -> wire.Entry:
    account = accounts.find(request.user)
    source, destination = account.resolve(request.source), account.resolve(request.destination)
    os.lstat(source)
    make_directories(os.path.dirname(destination), account)
    os.rename(source, destination)
    return describe(destination)


def remove(request: wire.Remove, _connection: Connection) -> wire.Done:
    path = accounts.find(request.user).resolve(request.path)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
    return wire.Done()


def list_dir(request: wire.ListDir, connection: Connection) -> wire.Done:
    path = accounts.find(request.user).resolve(request.path)
    require_directory(path)
    entries = _walk(path, request.depth)
    while batch := list(itertools.islice(entries, BATCH)):
        connection.send(wire.Entries(batch))
    return wire.Done()


def _walk(root: str, depth: int) -> Iterator[wire.Entry]:
    def children(directory: str, level: int) -> list[tuple[str, int]]:
        names = sorted(os.listdir(directory), reverse=True)
        return [(os.path.join(directory, name), level) for name in names]

    pending = children(root, 1)
    while pending:
        path, level = pending.pop()
        with contextlib.suppress(OSError):  # The entry vanished after its parent was listed.
            entry = describe(path)
            yield entry
            if level < depth and stat.S_ISDIR(entry.link_mode):
                pending += children(path, level + 1)


def _attributes(path: str) -> dict[str, str]:
    try:
        names = [name for name in os.listxattr(path) if name.startswith("user.")]
        return {printable(name): os.getxattr(path, name).decode(errors="replace") for name in names}
    except OSError:
        return {}
