"""Fetches the pinned release of Firecracker."""

import hashlib
import io
import tarfile
import urllib.request
from pathlib import Path

from engine.errors import HostError
from engine.host.architecture import architecture
from engine.vm.drivers.firecracker import PROGRAMS
from engine.vm.images.cache import cached

VERSION = "v1.16.2"
OLDEST_SUPPORTED = (1, 16)
TOO_OLD_ADVICE = (
    "it is out of support, and lacks fixes for restores and for isolation; "
    f"drop --firecracker-dir to get {VERSION}"
)
_RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"
_MAX_BYTES = 64 * 1024 * 1024


def fetch_firecracker(
    cache_dir: Path, releases: str = _RELEASES, sha256: str | None = None
) -> Path:
    """Download Firecracker and its jailer if needed, and return their directory.

    This call blocks.
    """
    suffix = f"{VERSION}-{architecture().name}"
    url = f"{releases}/{VERSION}/firecracker-{suffix}.tgz"
    expected = sha256 or architecture().firecracker_sha256

    def build(product: Path) -> None:
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                archive = response.read(_MAX_BYTES)
        except OSError as error:
            raise HostError(f"cannot download {url}: {error}; use --firecracker-dir") from error
        if (found := hashlib.sha256(archive).hexdigest()) != expected:
            raise HostError(f"{url} has SHA-256 {found}, not {expected}")
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for name in PROGRAMS:
                member = tar.extractfile(f"release-{suffix}/{name}-{suffix}")
                assert member
                (product / name).write_bytes(member.read())
                (product / name).chmod(0o755)

    return cached(
        cache_dir, "firecracker", expected[:16], f"Downloading Firecracker {VERSION}", build
    )
