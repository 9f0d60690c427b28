"""The disks of built-in templates."""

import os
import shutil
import ssl
from collections.abc import Callable
from pathlib import Path

import msgspec

from engine.host import package_tools, tools
from engine.host.architecture import architecture
from engine.records import Environment, Shape
from engine.vm.images import debian
from engine.vm.images.cache import cached, content_key

# $1 is the tree, and $2 is the host's CA bundle. These mounts end with the command, so that nothing
# of the host's stays in the image.
_ENTER = """
mount -t proc proc "$1/proc"
mount -t tmpfs run "$1/run"
cp "$2" "$1/run/host-ca.pem"
if [ "$3" = online ]; then
    for file in /etc/hosts /etc/resolv.conf; do
        touch "$1$file"
        mount --bind "$file" "$1$file"
    done
fi
tree=$1
shift 3
exec chroot "$tree" "$@"
"""
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Describes how to make a built-in template.

    `setup` runs as root in a chroot on the host, so a recipe must never come from a user.
    """

    name: str
    shape: Shape
    disk_mib: int
    packages: list[str]
    environment: Environment
    setup: str
    python_packages: list[str] = []
    setup_files: dict[str, str] = {}
    # Before the guest's memory is saved, `boot_files` are written and `warm_up` is run in it.
    # Changing either needs no new disk.
    boot_files: dict[str, str] = {}
    warm_up: str = ""

    @property
    def key(self) -> str:
        disk = (self.disk_mib, self.packages, self.python_packages, self.setup_files, self.setup)
        return content_key(debian.SUITE, architecture().name, repr(disk))


def build_disk(
    cache_dir: Path, recipe: Recipe, report: Callable[[str], None] = lambda _: None
) -> Path:
    """Build a recipe's disk unless it is cached, and return its path.

    This call blocks. `report` is told of each step as it begins.
    """

    def build(product: Path) -> None:
        tree = product / "tree"
        report("installing Debian packages")
        lean = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("locale", "info")]
        # The product is synced once, when it is whole.
        debian.bootstrap(tree, "apt", recipe.packages, *lean, "--dpkgopt=force-unsafe-io")
        (tree / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)
        if recipe.python_packages:
            report("installing Python packages")
            install = [
                "pip",
                "install",
                "--no-cache-dir",
                "--break-system-packages",
                "--ignore-installed",
                "--only-binary=:all:",
            ]
            settings = {**package_tools.pip_variables(), "PIP_CERT": "/run/host-ca.pem"}
            _run_inside(tree, [*install, *recipe.python_packages], settings)
        report("setting it up")
        for path, text in recipe.setup_files.items():
            (tree / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            (tree / path.lstrip("/")).write_text(text)
        _run_inside(tree, ["sh", "-euc", recipe.setup], {})
        report("making its disk")
        debian.make_disk(tree, product / "disk", recipe.disk_mib)
        shutil.rmtree(tree)

    doing = f"Building the {recipe.name} template"
    return cached(cache_dir, f"template-{recipe.name}", recipe.key, doing, build) / "disk"


def _run_inside(tree: Path, command: list[str], pip_settings: dict[str, str]) -> None:
    trust = package_tools.pip_trust() if pip_settings else None
    trust = trust or ssl.get_default_verify_paths().cafile or os.devnull
    mode = "online" if pip_settings else "offline"
    variables = {"PATH": _PATH, "LANG": "C.UTF-8", **pip_settings}
    tools.run_contained(["sh", "-ec", _ENTER, "sh", tree, trust, mode, *command], variables)
