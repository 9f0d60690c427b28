"""Tests whether KVM can run our guest. Some hosts have a /dev/kvm that cannot."""

import os
import subprocess
from pathlib import Path

from engine.errors import HostError
from engine.host import hardware, tools
from engine.host.architecture import architecture
from engine.vm.drivers.qemu import locate_qemu
from engine.vm.images.cache import cached, content_key

_BOOT_TIMEOUT_S = 10
_MARKER = b"guest-kernel-booted"


class _NoBoot(Exception):
    pass


def kvm_problem(cache_dir: Path, kernel: Path, initramfs: Path) -> str | None:
    """Return the reason why KVM cannot be used, or None if it can. This call blocks.

    The test is to boot a guest. Only success is cached, since a busy host can fail once.
    """
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except OSError as error:
        return f"/dev/kvm cannot be opened ({error.strerror})"
    try:
        qemu = locate_qemu()
    except HostError:
        return None  # There is nothing to fall back on, and Firecracker's own boot will tell.

    def build(_product: Path) -> None:
        if problem := _boot(qemu, kernel, initramfs):
            raise _NoBoot(problem)

    # Older releases also cached failures, under a key without "boots".
    key = content_key("boots", os.uname().release, hardware.cpu_model(), str(kernel.stat().st_size))
    try:
        cached(cache_dir, "kvm-probe", key, "Trying to boot a guest on KVM", build)
    except _NoBoot as failure:
        return str(failure)
    return None


def _boot(qemu: str, kernel: Path, initramfs: Path) -> str:
    # fmt: off
    argv: list[str | Path] = [
        tools.locate("setpriv"), "--pdeathsig", "KILL",
        qemu, "-accel", "kvm", "-cpu", "host", "-machine", architecture().kvm_machine, "-m", "256",
        "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
        "-kernel", kernel, "-initrd", initramfs,
        "-append", f"{architecture().qemu_kernel_arguments} quiet panic=-1 probe=1",
    ]
    # fmt: on
    try:
        result = subprocess.run(argv, input=b"", capture_output=True, timeout=_BOOT_TIMEOUT_S)
    except subprocess.TimeoutExpired as timeout:
        booted = _MARKER in (timeout.stdout or b"")
        return "" if booted else f"a guest did not boot on KVM within {_BOOT_TIMEOUT_S} s"
    complaint = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return "" if _MARKER in result.stdout else f"a guest failed to boot on KVM ({complaint})"
