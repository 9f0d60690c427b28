"""The disks of built-in templates."""

import shutil
from pathlib import Path

import msgspec

from engine.architecture import architecture
from engine.host import tools
from engine.images import debian
from engine.images.cache import cached, content_key
from engine.records import Environment, Shape


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`setup` runs as root in a chroot on the host, so a recipe must never come from a user."""

    name: str
    shape: Shape
    disk_mib: int
    packages: list[str]
    environment: Environment
    setup: str
    # Runs in the guest before its memory is saved, to load what first commands need.
    warm_up: str = ""

    @property
    def key(self) -> str:
        disk = (debian.SUITE, architecture().name, str(self.disk_mib), self.setup, *self.packages)
        return content_key(*disk)


def build_disk(cache_dir: Path, recipe: Recipe) -> Path:
    """Blocks."""

    def build(product: Path) -> None:
        tree = product / "tree"
        lean = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("man", "locale", "info")]
        debian.bootstrap(tree, "apt", recipe.packages, *lean)
        (tree / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)
        clean_shell = ["/usr/bin/env", "-i", "PATH=/usr/sbin:/usr/bin", "sh", "-euc"]
        tools.run_contained(["chroot", tree, *clean_shell, "umask 022\n" + recipe.setup])
        debian.make_disk(tree, product / "disk", recipe.disk_mib)
        shutil.rmtree(tree)

    doing = f"Building the {recipe.name} template from Debian packages"
    return cached(cache_dir, f"template-{recipe.name}", recipe.key, doing, build) / "disk"
