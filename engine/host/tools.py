"""Running the host's own programs."""

import functools
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine.errors import HostError

# The Debian package that provides each program.
PACKAGES = {
    "mmdebstrap": "mmdebstrap",
    "mkfs.ext4": "e2fsprogs",
    "mkfs.xfs": "xfsprogs",
    "nft": "nftables",
    "zstd": "zstd",
    "losetup": "mount",
    "mount": "mount",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}


@functools.cache
def locate(program: str, package: str | None = None) -> str:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if path is None:
        package = package or PACKAGES.get(program, program)
        raise HostError(f"{program} is not installed; run: sudo apt-get install {package}")
    return path


def run(
    argv: Sequence[str | Path],
    *,
    stdin: bytes = b"",
    cwd: Path | None = None,
    variables: Mapping[str, str] | None = None,
    title: str = "",
) -> bytes:
    """Run a program and return its output. If it fails, raise with the end of its error output."""
    command = [locate(str(argv[0])), *argv[1:]]
    result = subprocess.run(
        command, input=stdin, cwd=cwd, env=variables, capture_output=True, umask=0o022
    )
    if result.returncode:
        complaint = (result.stderr or result.stdout).decode(errors="replace").strip()[-2000:]
        raise HostError(f"{title or argv[0]} failed with status {result.returncode}: {complaint}")
    return result.stdout


def run_contained(argv: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> bytes:
    """Like `run`, but no mount or child of the program outlives this process, however it ends."""
    containment = ["setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--kill-child"]
    return run(
        [*containment, locate(str(argv[0])), *argv[1:]], variables=variables, title=str(argv[0])
    )
