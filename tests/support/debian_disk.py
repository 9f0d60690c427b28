"""The disk of a Debian 12 host, prepared out here at full speed."""

import shutil
import tempfile
from pathlib import Path

import engine
from e2b_compat.services.recipes import load_recipe
from engine.host import package_tools, tools
from engine.templates import recipes
from engine.vm.images import debian
from engine.vm.images.cache import cached, content_key
from engine.vm.images.parts import build_parts, guest_packages
from tests.support import assets, manual
from tests.support.internet import RESOLVER

ADDRESS, ROUTER, SHELL_PORT = "93.184.2.2", "93.184.2.1", 2222
CLONE, FIRECRACKER = "/root/e2b-compat", "/opt/firecracker"
SIZE_MIB = 32768
PACKAGES = "linux-image-amd64,systemd-sysv,udev,dbus,ifupdown,ca-certificates,sudo,make,python3"
# The first install is thrown away. It leaves the system packages that the real one will look for.
FETCH = f"""
    cd {CLONE}
    make setup
    .venv/bin/python -m pip download --quiet --no-deps --dest /var/cache/wheels -r requirements.lock
    .venv/bin/python -m pip download --quiet --no-deps --dest /var/cache/wheels editables
    rm -rf {CLONE} /root/.cache
    apt-get clean
    systemctl enable test-shell.socket
    # They would take the one processor at a random time.
    systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer fstrim.timer
"""
FILES = {
    "etc/fstab": "/dev/vda / ext4 errors=remount-ro 0 1\n",
    "etc/hostname": "debian\n",
    "etc/hosts": "127.0.0.1 localhost debian\n",
    "etc/resolv.conf": f"nameserver {RESOLVER}\n",
    "etc/network/interfaces": (
        f"auto eth0\niface eth0 inet static\naddress {ADDRESS}/30\ngateway {ROUTER}\n"
    ),
    # In place of ssh: it runs the script that it is sent, and ends with a line for its status.
    "etc/systemd/system/test-shell.socket": (
        f"[Socket]\nListenStream={SHELL_PORT}\nAccept=yes\n[Install]\nWantedBy=sockets.target\n"
    ),
    "etc/systemd/system/test-shell@.service": (
        "[Service]\nStandardInput=socket\nExecStart=/bin/sh /usr/local/lib/test-shell\n"
    ),
    "usr/local/lib/test-shell": 'sh -ec "$(cat)" 2>&1; printf "\\n%s" $?\n',
}
# $1 is the disk, $2 holds more files for it, and $3 is a script to run in it.
ENTER = """
    mount -o loop "$1" /mnt
    cp -a --sparse=always "$2/." /mnt
    mount -t proc proc /mnt/proc
    chroot /mnt env -i PATH=/usr/sbin:/usr/bin sh -ec "$3"
    umount --recursive /mnt
"""


def fresh_system():
    """A directory with `disk`, `vmlinuz` and `initrd.img`. The server is not installed yet."""

    def build(product):
        tree = product / "tree"
        options = ["--mode=root", "--variant=apt", f"--include={PACKAGES}"]
        options.append('--aptopt=APT::Sandbox::User "root"')
        options.append(f"--keyring={debian.KEYRING}")
        tools.run_contained(["mmdebstrap", *options, "bookworm", tree])
        write_files(tree, FILES)
        copy_clone(tree)
        pip = {**package_tools.pip_variables(), "PIP_CERT": "/run/host-ca.pem"}
        npm = assets.npm_variables(pip["PIP_CERT"]) | {"npm_config_cache": "/var/cache/npm"}
        recipes._run_inside(tree, ["sh", "-ec", FETCH], pip | npm)
        offline = {
            "etc/pip.conf": "[global]\nno-index=yes\nfind-links=/var/cache/wheels\n",
            "root/.npmrc": "offline=true\ncache=/var/cache/npm\n",
        }
        write_files(tree, offline)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(next(tree.glob(f"boot/{name}-*")), product / name)
        debian.make_disk(tree, product / "disk", SIZE_MIB)
        shutil.rmtree(tree)

    names = "scripts/setup", "requirements.lock", "console/package-lock.json"
    inputs = [(assets.REPOSITORY / name).read_bytes() for name in names]
    key = content_key(PACKAGES, FETCH, repr(FILES), *inputs)
    return cached(assets.CACHE, "test-host", key, "Making a Debian 12 host", build)


def guest_images():
    """The directories of the server's cache that it would download or build at its first start."""
    return [
        guest_packages(assets.CACHE).parent,
        build_parts(assets.CACHE)["kernel"].parent,
        engine.build_disk(assets.CACHE, load_recipe("base")).parent,
    ]


def make_installed_disk(disk):
    """Add the server as the manual says, with Firecracker and the guests' images."""
    commands = manual.block("cp -r . /opt").splitlines()
    script = "\n".join([f"cd {CLONE}", *(each for each in commands if "doctor" not in each)])
    with tempfile.TemporaryDirectory(dir=disk.parent) as directory:
        more = Path(directory)
        more.chmod(0o755)
        copy_clone(more)
        shutil.copytree(assets.firecracker_dir(), more / FIRECRACKER.lstrip("/"))
        for product in guest_images():
            shelf = more / "var/lib/e2b-compat/cache" / product.parent.name
            shelf.mkdir(parents=True)
            tools.run(["cp", "-a", product, shelf])
        tools.run(["cp", "--sparse=always", fresh_system() / "disk", disk])
        tools.run_contained(["sh", "-ec", ENTER, "sh", disk, more, script])


def copy_clone(tree):
    assets.copy_sources(tree / CLONE.lstrip("/"))


def write_files(tree, files):
    for name, text in files.items():
        (tree / name).unlink(missing_ok=True)
        (tree / name).write_text(text)
