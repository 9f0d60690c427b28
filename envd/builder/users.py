"""Finds and adds accounts by editing the image's files, since the image may have no `useradd`."""

import os
import re
import shutil

from envd import accounts
from envd.builder import Failed

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}")
_PASSWD, _GROUP = "/etc/passwd", "/etc/group"
_FIRST_ID, _LAST_ID = 1000, 2**31 - 1


def owner(text: str) -> accounts.Account:
    """Parse `user[:group]` into an account. Each part is a name or a number."""
    user, _, group = text.partition(":")
    if (uid := _number(user)) is None:
        account = accounts.find(user)
    else:
        account = accounts.Account(user, uid, uid, "/")
    if not group:
        return account
    gid = _number(group)
    gid = _ids(_GROUP).get(group) if gid is None else gid
    if gid is None:
        raise Failed(f"there is no group {group!r}")
    return account._replace(gid=gid)


def find_or_add(text: str) -> str:
    """Return the account name for `user[:group]`, adding the account if it is missing.

    The group is ignored: the account keeps its own.
    """
    name, users = text.partition(":")[0], _ids(_PASSWD)
    if not _NAME.fullmatch(name):
        raise Failed(f"{name[:100]!r} is not a valid user name")
    if (uid := _number(name)) is not None:
        name = next((each for each in users if users[each] == uid), f"user{uid}")
    if name not in users:
        taken = {*users.values(), *_ids(_GROUP).values()}
        free = (each for each in range(_FIRST_ID, _LAST_ID) if each not in taken)
        _add(name, next(free) if uid is None else uid)
    return name


def _add(name: str, uid: int) -> None:
    home, gid = f"/home/{name}", _ids(_GROUP).get(name)
    if gid is None:
        gid = uid
        _append(_GROUP, f"{name}:x:{gid}:")
    # Without /etc/shadow, an `x` as the password would make sudo refuse the account.
    shadowed = os.path.exists("/etc/shadow")
    _append(_PASSWD, f"{name}:{'x' if shadowed else '*'}:{uid}:{gid}::{home}:/bin/bash")
    if shadowed:
        _append("/etc/shadow", f"{name}:*:::::::")
    if os.path.isdir("/etc/skel") and not os.path.exists(home):
        shutil.copytree("/etc/skel", home, symlinks=True)
    os.makedirs(home, exist_ok=True)
    for directory, subdirectories, files in os.walk(home):
        for each in (".", *subdirectories, *files):
            os.lchown(os.path.join(directory, each), uid, gid)


def _append(path: str, line: str) -> None:
    with open(path, "ab+") as file:
        file.seek(max(0, file.tell() - 1))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(separator + line.encode() + b"\n")


def _ids(path: str) -> dict[str, int]:
    return {row[0]: int(row[2]) for row in accounts.rows(path)}


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,10}", text) and int(text) <= _LAST_ID else None
