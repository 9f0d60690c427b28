"""What the engine needs of a host, each with its remedy."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from engine.architecture import architecture
from engine.config import EngineConfig
from engine.errors import HostError
from engine.host import cgroups, tools
from engine.images.parts import build_parts
from engine.store.manifest import INITRAMFS, KERNEL
from engine.vmm import release
from engine.vmm.firecracker import firecracker_version
from engine.vmm.probe import kvm_problem

_WANTED_FREE_GIB = 6


class Finding(NamedTuple):
    level: Literal["ok", "warning", "failure"]
    subject: str
    remedy: str = ""


def _need(met: bool, subject: str, remedy: str) -> Finding:
    return Finding("ok", subject) if met else Finding("failure", subject, remedy)


def _want(met: bool, subject: str, remedy: str) -> Finding:
    return Finding("ok", subject) if met else Finding("warning", subject, remedy)


def check_host(config: EngineConfig) -> Iterator[Finding]:
    """Blocks; the first KVM check fetches the guest's kernel and tries to boot it."""
    essentials = list(_essentials(config))
    yield from essentials
    loop = Path("/dev/loop-control").exists()
    yield _want(loop, "loop devices", "run: sudo modprobe loop; or keep the data on XFS or btrfs")
    holder = next(path for path in (config.data_dir, *config.data_dir.parents) if path.exists())
    roomy = shutil.disk_usage(holder).free >= _WANTED_FREE_GIB * 2**30
    yield _want(roomy, f"{_WANTED_FREE_GIB} GiB free in {holder}", "free some, or use --data-dir")
    if all(finding.level == "ok" for finding in essentials):
        yield from _virtualization(config)
    yield from _tenant_separation()


def _essentials(config: EngineConfig) -> Iterator[Finding]:
    yield _need(os.geteuid() == 0, "root rights", "run it with sudo")
    programs = dict(tools.PACKAGES)
    if config.vmm != "firecracker":
        programs[architecture().qemu] = architecture().qemu_package
    for program, package in programs.items():
        try:
            yield Finding("ok", tools.locate(program, package))
        except HostError:
            yield Finding("failure", program, f"run: sudo apt-get install {package}")
    keyring = Path("/usr/share/keyrings/debian-archive-keyring.gpg").exists()
    yield _need(
        keyring, "Debian's signing keys", "run: sudo apt-get install debian-archive-keyring"
    )
    yield _need(Path("/dev/net/tun").exists(), "/dev/net/tun", "run: sudo modprobe tun")
    try:
        cgroups.find_mounts()
        yield Finding("ok", "cgroups")
    except HostError as error:
        yield Finding("failure", "cgroups", f"{error}; boot with them turned on")


def _virtualization(config: EngineConfig) -> Iterator[Finding]:
    try:
        parts = build_parts(config.cache_dir)
        problem = kvm_problem(config.cache_dir, config.kernel or parts[KERNEL], parts[INITRAMFS])
        remedy = (
            f"{problem}, so guests are emulated: about 15 times slower, and no security boundary. "
            "Use bare metal or turn on nested virtualization, or give a matching --kernel"
        )
        yield (_need if config.vmm == "firecracker" else _want)(problem is None, "KVM", remedy)
        if config.firecracker_dir:
            version = firecracker_version(config.firecracker_dir / "firecracker")
            subject = f"Firecracker {'.'.join(map(str, version))}"
            remedy = f"it is out of support; drop --firecracker-dir to get {release.VERSION}"
            yield _want(version >= release.OLDEST_SUPPORTED, subject, remedy)
    except (HostError, OSError) as error:
        yield Finding("failure", "the guest's kernel and the VMM", str(error))


def _tenant_separation() -> Iterator[Finding]:
    def read(path: str) -> str:
        return Path(path).read_text().strip() if Path(path).exists() else ""

    only = "matters only between tenants who distrust each other:"
    yield _want(
        read("/sys/devices/system/cpu/smt/active") != "1", "no SMT", f"{only} boot with nosmt"
    )
    merging = read("/sys/kernel/mm/ksm/run") == "1"
    yield _want(not merging, "no page merging", f"{only} write 2 to /sys/kernel/mm/ksm/run")
    swap = len(read("/proc/swaps").splitlines()) > 1
    yield _want(not swap, "no swap", "guest memory can reach it: run swapoff -a, or encrypt it")
    flaws = Path("/sys/devices/system/cpu/vulnerabilities").glob("*")
    open_flaws = sorted(path.name for path in flaws if path.read_text().startswith("Vulnerable"))
    remedy = f"{only} update the kernel and microcode ({', '.join(open_flaws)})"
    yield _want(not open_flaws, "processor flaws mitigated", remedy)
