"""What the tests download to imitate other hosts."""

from engine.vm.images import debian
from engine.vm.images.cache import cached, content_key
from tests.support.assets import CACHE

_PACKAGES = (
    *("ubuntu-keyring", "debian-archive-keyring"),
    *("sudo", "libpam-modules", "busybox-static", "base-files"),
)


def fetch():
    """Return a tree of unpacked packages, which also has apt's copy of the suite's indexes."""

    def build(product):
        debian.bootstrap(product / "tree", "extract", _PACKAGES, "--skip=cleanup/apt/lists")

    key = content_key(debian.SUITE, *_PACKAGES)
    return cached(CACHE, "test-hosts", key, "Fetching other hosts' keys and sudo", build) / "tree"
