"""Debian file trees, and disks made from them."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from engine.errors import HostError
from engine.host import tools

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


class Unverifiable(HostError):
    """The host has no key that signed the suite."""


def bootstrap(tree: Path, variant: str, packages: Sequence[str], *options: str) -> None:
    included = (f"--include={package}" for package in packages)
    _mmdebstrap(tree, f"--variant={variant}", *included, *options)


def verify_suite() -> None:
    """Fetch the suite's indexes as a build would, and install nothing. Gives up quickly."""
    impatient = ['--aptopt=Acquire::Retries "0"', '--aptopt=Acquire::http::Timeout "10"']
    _mmdebstrap(Path("/dev/null"), "--simulate", "--variant=extract", *impatient)


def _mmdebstrap(target: Path, *options: str) -> None:
    if not KEYRING.exists():
        raise Unverifiable(
            f"{KEYRING} is missing; run: sudo apt-get install debian-archive-keyring"
        )
    # apt's own unprivileged user cannot enter the cache.
    as_root = '--aptopt=APT::Sandbox::User "root"'
    # Ubuntu's apt does not trust Debian's keys. A directory, since apt deprecates a single file.
    with tempfile.TemporaryDirectory() as trusted:
        shutil.copy(KEYRING, trusted)
        keys = [f"--keyring={trusted}", "--skip=check/signed-by"]
        argv = ["mmdebstrap", "--mode=root", *keys, as_root, *options, SUITE]
        try:
            tools.run_contained([*argv, target])
        except HostError as error:
            if "InRelease' is not signed" not in str(error):
                raise
            raise Unverifiable(
                f"{KEYRING} cannot verify Debian {SUITE}; upgrade debian-archive-keyring, which "
                f"takes Debian 12, Ubuntu 24.04 or later\n{error}"
            ) from None


def make_disk(tree: Path, disk: Path, size_mib: int, *options: str) -> None:
    with disk.open("wb") as file:
        file.truncate(size_mib * 2**20)
    # The file is all zeros already; writing more would only make it less sparse.
    lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
    tools.run_contained(
        ["mkfs.ext4", "-q", "-b4096", "-m0", "-E", lazily, *options, "-d", tree, disk]
    )
