"""What only `make soak` downloads."""

import hashlib
import subprocess

import engine
from e2b_compat.services.recipes import load_recipe
from engine.vm.images import debian
from engine.vm.images.cache import cached, content_key
from tests.support.assets import CACHE, python_client

DESKTOP_CLIENTS = ("e2b-desktop", "playwright")
USE_ARCHIVE = "echo 'deb [trusted=yes] http://packages.test/ ./' > /etc/apt/sources.list"
_ARCHIVED = (
    *("docker.io", "docker-cli", "docker-compose", "podman", "aardvark-dns", "passt", "uidmap"),
    *("systemd", "systemd-sysv", "openssh-server", "sudo", "socat", "curl", "ca-certificates"),
    *("fuse3", "iptables", "git", "nfs-common", "less", "nftables", "iputils-ping", "jq"),
    *("iproute2", "procps", "dbus", "kmod"),
)


def debian_archive():
    """Some of Debian's packages, as the paths and files of a repository."""

    def build(product):
        keep = f"--extract-hook=sync-out /var/cache/apt/archives {product}"
        debian.bootstrap("/dev/null", "extract", _ARCHIVED, "--skip=essential/unlink", keep)
        with (product / "Packages").open("wb") as index:
            for number, path in enumerate(sorted(product.glob("*.deb"))):
                data, path = path.read_bytes(), path.rename(product / f"{number}.deb")
                index.write(subprocess.check_output(["dpkg-deb", "--field", path]))
                digest = hashlib.sha256(data).hexdigest()
                index.write(
                    f"Filename: {path.name}\nSize: {len(data)}\nSHA256: {digest}\n\n".encode()
                )

    key = content_key(debian.SUITE, *_ARCHIVED)
    directory = cached(CACHE, "test-archive", key, "Fetching Debian's packages", build)
    packages = {f"/{path.name}": path.read_bytes() for path in directory.glob("*.deb")}
    return packages | {"/./Packages": (directory / "Packages").read_bytes()}


def fetch():
    debian_archive()
    python_client(*DESKTOP_CLIENTS)
    engine.build_disk(CACHE, load_recipe("desktop"))
