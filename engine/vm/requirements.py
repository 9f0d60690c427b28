"""Checks the host against the engine's needs, and reports what it finds and how to fix it."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from engine.config import EngineConfig
from engine.errors import HostError
from engine.host import cgroups, tools
from engine.host.architecture import architecture
from engine.store.backing import PLUG
from engine.store.manifest import INITRAMFS, KERNEL
from engine.vm.drivers import release
from engine.vm.drivers.firecracker import firecracker_version
from engine.vm.drivers.probe import kvm_problem
from engine.vm.images import debian
from engine.vm.images.parts import build_parts

_FIRST_START_BYTES = 6 * 2**30
_LEAST_TIMER_PERIOD_US = 1000


class Finding(NamedTuple):
    level: Literal["ok", "warning", "failure"]
    subject: str
    remedy: str = ""

    @classmethod
    def comparing(
        cls,
        what: str,
        found: str,
        needed: str,
        remedy: str,
        *,
        met: bool | None = None,
        vital: bool = False,
    ) -> "Finding":
        """Make a finding that shows `found` beside `needed`.

        Without `met`, the need is met if the two are equal.
        """
        subject = f"{what} (found {found}, {'needs' if vital else 'wants'} {needed})"
        if found == needed if met is None else met:
            return cls("ok", subject)
        return cls("failure" if vital else "warning", subject, remedy)


def check_host(config: EngineConfig) -> Iterator[Finding]:
    """Yield a finding for each requirement.

    This call blocks. The first KVM check fetches the guest's kernel and tries to boot it.
    """
    essentials = list(_essentials(config))
    yield from essentials
    remedy = "run: sudo modprobe loop; or keep the data on XFS or btrfs"
    yield _device("loop devices", "/dev/loop-control", remedy, vital=False)
    yield _free_space(config)
    if all(finding.level == "ok" for finding in essentials):
        yield (keys := _signing_keys())
        if keys.level != "failure":
            yield from _virtualization(config)
    yield from _cgroup_speed()
    yield from _tenant_separation()


def _essentials(config: EngineConfig) -> Iterator[Finding]:
    user = f"uid {os.geteuid()}"
    yield Finding.comparing("root rights", user, "uid 0", "run it with sudo", vital=True)
    programs = dict(tools.PACKAGES)
    if config.vmm != "firecracker":
        programs[architecture().qemu] = architecture().qemu_package
    for program, package in programs.items():
        try:
            yield Finding("ok", tools.locate(program, package))
        except HostError:
            yield Finding("failure", program, f"run: sudo apt-get install {package}")
    if not debian.KEYRING.exists():
        remedy = "run: sudo apt-get install debian-archive-keyring"
        yield Finding.comparing("Debian's keys", "none", str(debian.KEYRING), remedy, vital=True)
    yield _device("tap devices", "/dev/net/tun", "run: sudo modprobe tun", vital=True)
    try:
        cgroups.find_mounts()
        yield Finding("ok", "cgroups")
    except HostError as error:
        yield Finding("failure", "cgroups", f"{error}; boot with them turned on")


def _device(what: str, path: str, remedy: str, *, vital: bool) -> Finding:
    if Path(path).exists():
        return Finding("ok", what)
    return Finding.comparing(what, "none", path, remedy, vital=vital)


def _free_space(config: EngineConfig) -> Finding:
    store, image = config.data_dir / "store", config.data_dir / "store.img"
    holder = next(path for path in (store, *store.parents) if os.path.exists(path))
    free = shutil.disk_usage(holder).free
    if os.path.exists(image) and os.path.ismount(store):
        outside = shutil.disk_usage(config.data_dir).free
        # With a plug, the host has already set aside the free space inside the image.
        if os.path.exists(store / PLUG):
            free += min((store / PLUG).stat().st_size, outside)
        else:
            free = min(free, outside)
    needed, purpose = config.store_reserve_mib * 2**20, "the reserve"
    if not (os.path.exists(image) or os.path.exists(store / "checkpoints")):
        needed, purpose = needed + _FIRST_START_BYTES, "a first start and the reserve"
    return Finding.comparing(
        f"free space for {config.data_dir}",
        f"{free * 10 // 2**30 / 10} GiB",  # Rounded down, so that too little never looks enough.
        f"{needed / 2**30:.1f} GiB for {purpose}",
        "free some, or use --data-dir",
        met=free >= needed,
    )


def _signing_keys() -> Finding:
    what, needed = "Debian's keys", f"one that signed {debian.SUITE}"
    try:
        debian.verify_suite()
    except debian.Unverifiable as error:
        return Finding.comparing(what, "none", needed, str(error).partition("\n")[0], vital=True)
    except HostError as error:
        complaint = re.search(r"^E: (.*)", str(error), re.MULTILINE)
        reason = complaint[1] if complaint else " ".join(str(error).split())
        return Finding("warning", what, f"cannot be tried without Debian's archive ({reason})")
    return Finding("ok", f"{what} verify {debian.SUITE}")


def _virtualization(config: EngineConfig) -> Iterator[Finding]:
    try:
        parts = build_parts(config.cache_dir)
        problem = kvm_problem(config.cache_dir, config.kernel or parts[KERNEL], parts[INITRAMFS])
        remedy = (
            f"{problem}, so guests are emulated: about 15 times slower, and no security boundary. "
            "Use bare metal or turn on nested virtualization, or give a matching --kernel"
        )
        if problem:
            yield Finding("failure" if config.vmm == "firecracker" else "warning", "KVM", remedy)
        else:
            yield Finding("ok", "KVM")
        if config.firecracker_dir:
            version = firecracker_version(config.firecracker_dir / "firecracker")
            yield Finding.comparing(
                "Firecracker",
                ".".join(map(str, version)),
                "{}.{} or later".format(*release.OLDEST_SUPPORTED),
                release.TOO_OLD_ADVICE,
                met=version >= release.OLDEST_SUPPORTED,
            )
    except (HostError, OSError) as error:
        yield Finding("failure", "the guest's kernel and the VMM", str(error))


def _cgroup_speed() -> Iterator[Finding]:
    """Check that cgroup v2 is mounted with favordynmods.

    Since Linux 6.0, joining a cgroup waits out an RCU grace period unless that option is set.
    """
    mounts = [line.split() for line in _read("/proc/self/mounts").splitlines()]
    kinds = {kind for _, _, kind, *_ in mounts}
    if "cgroup" in kinds or int(os.uname().release.partition(".")[0]) < 6:
        return
    for _, mount, _, options, *_ in [each for each in mounts if each[2] == "cgroup2"][:1]:
        yield Finding.comparing(
            "cgroups' mount options",
            options,
            "favordynmods",
            "each VM starts slower; after each boot, "
            f"run: sudo mount -o remount,favordynmods {mount}",
            met="favordynmods" in options.split(","),
        )


def _tenant_separation() -> Iterator[Finding]:
    def setting(what: str, on: bool, remedy: str) -> Finding:
        return Finding.comparing(what, "on" if on else "off", "off", remedy)

    only = "matters only between tenants who distrust each other:"
    smt = _read("/sys/devices/system/cpu/smt/active") == "1"
    yield setting("SMT", smt, f"{only} boot with nosmt")
    merging = _read("/sys/kernel/mm/ksm/run") == "1"
    yield setting("page merging", merging, f"{only} write 2 to /sys/kernel/mm/ksm/run")
    swap = len(_read("/proc/swaps").splitlines()) > 1
    yield setting("swap", swap, "guest memory can reach it: run swapoff -a, or encrypt it")
    flaws = Path("/sys/devices/system/cpu/vulnerabilities").glob("*")
    open_flaws = sorted(path.name for path in flaws if path.read_text().startswith("Vulnerable"))
    remedy = f"{only} update the kernel and microcode"
    yield Finding.comparing("open processor flaws", ", ".join(open_flaws) or "none", "none", remedy)
    if period := _read("/sys/module/kvm/parameters/min_timer_period_us"):  # Only on x86.
        yield Finding.comparing(
            "KVM's shortest timer period",
            f"{period} us",
            f"{_LEAST_TIMER_PERIOD_US} us or more",
            f"{only} a guest's timer ticks outside its CPU cap; "
            f"boot with kvm.min_timer_period_us={_LEAST_TIMER_PERIOD_US}",
            met=int(period) >= _LEAST_TIMER_PERIOD_US,
        )


def _read(path: str) -> str:
    return Path(path).read_text().strip() if Path(path).exists() else ""
