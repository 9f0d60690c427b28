"""Chooses the VMM, and gathers what it boots guests with."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from engine.config import EngineConfig
from engine.errors import HostError
from engine.host import hardware
from engine.host.architecture import architecture
from engine.store.manifest import INITRAMFS, KERNEL, Platform
from engine.vm.drivers.driver import Driver
from engine.vm.drivers.firecracker import PROGRAMS, Firecracker, firecracker_version
from engine.vm.drivers.probe import kvm_problem
from engine.vm.drivers.qemu import Qemu, qemu_version
from engine.vm.drivers.release import OLDEST_SUPPORTED, TOO_OLD_ADVICE, fetch_firecracker
from engine.vm.images.parts import build_parts

DRIVERS: dict[str, Driver] = {driver.name: driver for driver in (Firecracker(), Qemu())}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    platform: Platform
    parts: dict[str, Path]
    reason: str

    @property
    def emulated(self) -> bool:
        return DRIVERS[self.platform.vmm].emulated

    def __str__(self) -> str:
        return f"{self.platform.vmm} {'.'.join(map(str, self.platform.vmm_version))}"


def choose_backend(config: EngineConfig) -> Backend:
    """Choose the VMM, and gather the parts that guests boot with.

    This call blocks, on first use for as long as it takes to build those parts.
    """
    if config.kernel and not config.kernel.is_file():
        raise HostError(f"the kernel {config.kernel} is not a file")
    parts = build_parts(config.cache_dir)
    if config.kernel:
        parts[KERNEL] = config.kernel
    if config.vmm == "qemu":
        return _qemu(parts, "it was asked for")
    if config.vmm == "firecracker":
        if not os.access("/dev/kvm", os.R_OK | os.W_OK):
            raise HostError("Firecracker needs /dev/kvm; turn on virtualization, or use --vmm qemu")
        return _firecracker(config, parts, "it was asked for")
    if problem := kvm_problem(config.cache_dir, parts[KERNEL], parts[INITRAMFS]):
        return _qemu(parts, problem)
    return _firecracker(config, parts, "KVM is available")


def _qemu(parts: dict[str, Path], reason: str) -> Backend:
    return Backend(_platform(Qemu.name, qemu_version()), parts, reason)


def _firecracker(config: EngineConfig, parts: dict[str, Path], reason: str) -> Backend:
    directory = config.firecracker_dir or fetch_firecracker(config.cache_dir)
    programs = {name: directory / name for name in PROGRAMS}
    for program in programs.values():
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise HostError(f"{program} is not an executable file")
    version = firecracker_version(programs["firecracker"])
    backend = Backend(_platform(Firecracker.name, version), parts | programs, reason)
    if version < OLDEST_SUPPORTED:
        _log.warning("%s is older than %d.%d: %s", backend, *OLDEST_SUPPORTED, TOO_OLD_ADVICE)
    return backend


def _platform(vmm: str, version: tuple[int, ...]) -> Platform:
    return Platform(vmm, version, architecture().name, hardware.cpu_model(), os.uname().release)
