"""A user's host: Debian 12 with its own kernel and systemd, on the simulated internet.

QEMU emulates AMD's virtualization extensions for it, so its KVM works, slowly.
"""

import contextlib
import shlex
import socket
import subprocess
from pathlib import Path

from engine.vm.drivers.qemu import emulated_kernel_arguments, locate_qemu
from tests.support import debian_disk
from tests.support.debian_disk import ADDRESS, ROUTER, SHELL_PORT
from tests.support.internet import HOST, ip
from tests.support.waiting import eventually

MEMORY_MIB = 6144


class DebianHost:
    def __init__(self, home):
        self.disk, self.console = home / "disk", home / "console"

    @contextlib.contextmanager
    def running(self, internet):
        system = debian_disk.fresh_system()
        arguments = f"{emulated_kernel_arguments()} root=/dev/vda net.ifnames=0 quiet"
        # fmt: off
        command = [
            "setpriv", "--pdeathsig", "KILL", locate_qemu(), "-nodefaults", "-display", "none",
            "-accel", "tcg,tb-size=1024", "-cpu", "max", "-smp", "1", "-m", str(MEMORY_MIB),
            "-machine", "q35", "-serial", f"file:{self.console}", "-device", "virtio-rng-pci",
            "-drive", f"file={self.disk},format=raw,if=virtio,cache=unsafe",
            "-netdev", "tap,id=net,ifname=debian,script=no,downscript=no",
            "-device", "virtio-net-pci,netdev=net,romfile=",
            "-kernel", system / "vmlinuz", "-initrd", system / "initrd.img", "-append", arguments,
        ]
        # fmt: on
        with _wired(internet), subprocess.Popen(command, stdin=subprocess.DEVNULL) as machine:
            try:
                self.wait_for_boot()
                yield self
            finally:
                machine.kill()

    def wait_for_boot(self):
        eventually(lambda: self.accepts(SHELL_PORT), timeout=120, interval=0.2)
        self.run("systemctl is-system-running --wait || { systemctl --failed; false; }")

    def reboot(self):
        ask = "cat /proc/sys/kernel/random/boot_id"
        before = self.run(ask)
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot")
        eventually(lambda: not self.accepts(SHELL_PORT), timeout=120, interval=0.2)
        self.wait_for_boot()
        assert self.run(ask) != before

    def accepts(self, port):
        with socket.socket() as sock:
            sock.settimeout(5)
            return sock.connect_ex((ADDRESS, port)) == 0

    def run(self, script, timeout=600):
        """Run a shell script as root, which must succeed. Return its output."""
        with socket.create_connection((ADDRESS, SHELL_PORT), timeout) as sock:
            sock.sendall(script.encode())
            sock.shutdown(socket.SHUT_WR)
            with sock.makefile(errors="replace") as reply:
                output, _, status = reply.read().rpartition("\n")
        assert status == "0", f"{script}\nended with {status}:\n{output}"
        return output.strip()

    def write(self, path, text):
        self.run(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} > {path}")


@contextlib.contextmanager
def _wired(internet):
    """This namespace is the router between the host and the simulated internet."""
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    ip("tuntap add debian mode tap", f"address add {ROUTER}/30 dev debian", "link set debian up")
    try:
        with internet.namespace.entered():
            ip(f"route add {ADDRESS} via {HOST} dev outside onlink table local")
        yield
    finally:
        ip("link delete debian")
