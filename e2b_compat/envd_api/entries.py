"""Directory entries as E2B's envd shows them."""

import posixpath
import stat

from e2b_compat.http.bodies import timestamp
from engine import wire

ATTRIBUTE_PREFIX = "user.e2b."
_TYPES = {"file": "FILE_TYPE_FILE", "directory": "FILE_TYPE_DIRECTORY"}
_TYPE_LETTERS = {
    stat.S_IFDIR: "d",
    stat.S_IFLNK: "L",
    stat.S_IFBLK: "D",
    stat.S_IFCHR: "Dc",
    stat.S_IFIFO: "p",
    stat.S_IFSOCK: "S",
}
_FLAG_LETTERS = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}


def entry_view(entry: wire.Entry) -> dict[str, object]:
    view: dict[str, object] = {
        "name": posixpath.basename(entry.path) or "/",
        "type": _TYPES.get(entry.kind, "FILE_TYPE_UNSPECIFIED"),
        "path": entry.path,
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": _permissions(entry.link_mode & 0xFFFF),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": timestamp(entry.modified_ns / 1e9),
        "metadata": metadata(entry),
    }
    if entry.link_target is not None:
        view["symlinkTarget"] = entry.link_target
    return view


def metadata(entry: wire.Entry) -> dict[str, str]:
    ours = (name for name in entry.attributes if name.startswith(ATTRIBUTE_PREFIX))
    return {name.removeprefix(ATTRIBUTE_PREFIX): entry.attributes[name] for name in ours}


def _permissions(mode: int) -> str:
    """Format `mode` as Go's `FileMode` does."""
    letters = _TYPE_LETTERS.get(stat.S_IFMT(mode), "")
    letters += "".join(letter for flag, letter in _FLAG_LETTERS.items() if mode & flag)
    return (letters or "-") + stat.filemode(mode & 0o777)[1:]
