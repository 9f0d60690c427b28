"""All that differs between x86-64 and aarch64. Guests have the host's architecture."""

import functools
import os
from dataclasses import dataclass

from engine.errors import HostError


@dataclass(frozen=True)
class Architecture:
    name: str
    debian_name: str
    loader: str
    kernel_is_wrapped: bool
    has_tsc: bool
    qemu_package: str
    qemu_machine: str
    qemu_cpu: str
    qemu_kernel_arguments: str
    firecracker_kernel_arguments: str
    firecracker_sha256: str

    @property
    def qemu(self) -> str:
        return f"qemu-system-{self.name}"

    @property
    def kvm_machine(self) -> str:
        """The QEMU machine to use with KVM, which accepts any version of the GIC.

        KVM offers only the host's own version, and Firecracker works with version 2 as well as 3.
        """
        return self.qemu_machine.replace("gic-version=3", "gic-version=max")

    @property
    def triplet(self) -> str:
        return f"{self.name}-linux-gnu"


_TABLE = {
    "x86_64": Architecture(
        name="x86_64",
        debian_name="amd64",
        loader="ld-linux-x86-64.so.2",
        kernel_is_wrapped=True,
        has_tsc=True,
        qemu_package="qemu-system-x86",
        qemu_machine="microvm,rtc=on,pit=off",  # Guests use no PIT, but QEMU would tick it.
        # x86-64-v2, which numpy needs. Without arat, an idle guest never stops its timer tick.
        qemu_cpu="qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+arat",
        # QEMU 7 can leave garbage in the flags after cmpxchg16b, which now and then panics a kernel
        # that uses it for every allocation.
        qemu_kernel_arguments=(
            "console=ttyS0 reboot=t i8042.nokbd i8042.noaux no_timer_check clearcpuid=cx16"
        ),
        # No device needs bounce buffers, which would take 64 MiB of a guest above 3 GiB.
        firecracker_kernel_arguments=(
            "console=ttyS0 reboot=k pci=off i8042.nokbd i8042.noaux swiotlb=noforce"
        ),
        firecracker_sha256="32e3cdcd4081f91fe2b024a266f57dcb3b4e5fec5033e0cb22467ad7f7820bda",
    ),
    "aarch64": Architecture(
        name="aarch64",
        debian_name="arm64",
        loader="ld-linux-aarch64.so.1",
        kernel_is_wrapped=False,
        has_tsc=False,
        qemu_package="qemu-system-arm",
        qemu_machine="virt,gic-version=3",
        qemu_cpu="cortex-a72",
        qemu_kernel_arguments="console=ttyAMA0",
        firecracker_kernel_arguments="console=ttyS0 keep_bootcon pci=off swiotlb=noforce",
        firecracker_sha256="751365040ca3dde7616c5a1d97cc1304674fae469ce02993104eab22f5961950",
    ),
}


@functools.cache
def architecture() -> Architecture:
    machine = os.uname().machine
    if machine not in _TABLE:
        raise HostError(f"this host is {machine}; only x86_64 and aarch64 are supported")
    return _TABLE[machine]
