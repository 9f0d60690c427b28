"""A host with working KVM, for machines that have none.

QEMU emulates AMD's virtualization extensions, so a guest of it can run Firecracker. It sees this
machine's files through a read-only mount under an overlay, and has no network. It proves
behaviour, never speed.
"""

import shlex
import shutil
import string
import subprocess
import time
from pathlib import Path

from engine.host import hardware, tools
from engine.vm.drivers.qemu import emulated_kernel_arguments, locate_qemu
from engine.vm.images.parts import build_parts, guest_packages
from tests.support.assets import CACHE
from tests.support.waiting import eventually

MEMORY_MIB = 4096
SILENCE_S = 120
# A nested guest's timer ticks every 4 ms. On a slow machine, emulating a tick takes nearly as long,
# and the guest does little else. So the host's clock, which its guests share, is made to run slow.
CLOCK_SLOWDOWN = 4
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /lower /scratch /host
mount -t proc proc /proc
mount -t devtmpfs dev /dev
modprobe -a virtio_blk overlay xfs tun kvm-amd veth nft_tproxy nft_reject_inet nft_limit nft_fib_inet
mount -t virtiofs -o ro host /lower
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir -m 1777 /host/dev/shm
mount -t cgroup2 -o favordynmods cgroup2 /host/sys/fs/cgroup
ip link set lo up
ulimit -n 20000
cp /job /bin/busybox /host/
# The jailer's pivot_root needs a real root, not a chroot.
exec switch_root /host /busybox sh -c 'while /busybox sleep 5; do echo; done & /bin/sh /job; echo "job ended with $?"; /busybox reboot -f'
"""


class HostFroze(Exception):
    """Even the shell loop that keeps printing a line has stopped. No test failure does that."""


def run_in_emulated_host(job, disks, workspace, timeout):
    """Run the shell script `job`, and return whether it passed and what it printed.

    `disks` has the XFS image to mount at each path.
    """
    workspace.mkdir()
    socket, console = workspace / "fs.sock", workspace / "console"
    virtiofsd = next(
        filter(Path.exists, map(Path, ("/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd")))
    )
    with_us = ["setpriv", "--pdeathsig", "KILL"]
    sharing = [
        *with_us,
        virtiofsd,
        f"--socket-path={socket}",
        "-o",
        "source=/,cache=always,sandbox=chroot",
    ]
    # The kernel believes this, since a microvm without a PIT has no other timer to check it by.
    slow_clock = f"tsc_early_khz={hardware.tsc_khz() * CLOCK_SLOWDOWN}"
    drives, mounts = [], "set -e\n"
    for letter, (path, image) in zip(string.ascii_lowercase, disks.items(), strict=False):
        drives += ["-drive", f"file={image},format=raw,if=virtio,cache=unsafe"]
        place = shlex.quote(str(path))
        mounts += f"/busybox mkdir -p {place}\n/busybox mount -t xfs /dev/vd{letter} {place}\n"
    # fmt: off
    machine = [
        *with_us, locate_qemu(), "-nodefaults", "-no-reboot", "-display", "none",
        "-accel", "tcg,tb-size=1024", "-cpu", "max", "-smp", "1", "-m", str(MEMORY_MIB),
        "-object", f"memory-backend-memfd,id=ram,size={MEMORY_MIB}M,share=on",
        "-machine", "microvm,pcie=on,rtc=on,pit=off,memory-backend=ram", "-serial", f"file:{console}",
        "-chardev", f"socket,id=fs,path={socket}", "-device", "vhost-user-fs-pci,chardev=fs,tag=host",
        *drives, "-kernel", build_parts(CACHE)["kernel"],
        "-initrd", make_initramfs(mounts + job, workspace),
        "-append", f"{emulated_kernel_arguments()} {slow_clock} quiet panic=-1",
    ]
    # fmt: on
    with subprocess.Popen(sharing, stderr=subprocess.DEVNULL) as share:
        try:
            eventually(socket.exists)
            with subprocess.Popen(machine, stdin=subprocess.DEVNULL) as host:
                try:
                    watch(host, console, timeout)
                finally:
                    host.kill()
        finally:
            share.kill()
    output = console.read_text(errors="replace")
    return "job ended with 0" in output, output


def watch(host, console, timeout):
    """Return when it ends or its time is up; the output then shows how far it came."""
    started = time.time()
    while host.poll() is None and time.time() - started < timeout:
        time.sleep(1)
        heard = console.stat().st_mtime if console.exists() else started
        if time.time() - heard > SILENCE_S:
            raise HostFroze(console.read_text(errors="replace")[-3000:])


def make_initramfs(job, workspace):
    packages, tree = guest_packages(CACHE), workspace / "initramfs"
    modules = shutil.copytree(packages / "usr/lib/modules", tree / "lib/modules", symlinks=True)
    (tree / "bin").mkdir()
    busybox = shutil.copy(packages / "usr/bin/busybox", tree / "bin")
    tools.run([busybox, "depmod", "-b", tree, next(modules.iterdir()).name])
    (tree / "job").write_text(job)
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    command = f"find . | {shlex.quote(busybox)} cpio -o -H newc > ../initramfs.cpio"
    tools.run(["sh", "-c", command], cwd=tree)
    return workspace / "initramfs.cpio"
