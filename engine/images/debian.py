"""Debian file trees, and disks made from them."""

from collections.abc import Sequence
from pathlib import Path

from engine.host import tools

SUITE = "trixie"


def bootstrap(tree: Path, variant: str, packages: Sequence[str], *options: str) -> None:
    selection = [f"--variant={variant}", f"--include={','.join(packages)}"]
    # apt's own unprivileged user cannot enter the cache.
    as_root = '--aptopt=APT::Sandbox::User "root"'
    tools.run_contained(["mmdebstrap", "--mode=root", *selection, as_root, *options, SUITE, tree])


def make_disk(tree: Path, disk: Path, size_mib: int, *options: str) -> None:
    with disk.open("wb") as file:
        file.truncate(size_mib * 2**20)
    # The file is all zeros already; writing more would only make it less sparse.
    lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
    tools.run_contained(
        ["mkfs.ext4", "-q", "-b4096", "-m0", "-E", lazily, *options, "-d", tree, disk]
    )
