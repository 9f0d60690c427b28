"""A VM's network namespace: one tap, and no uplink.

It has no name and no mount. It lives while the VMM or one of our descriptors does, so a crash
cannot leak it.
"""

import contextlib
import fcntl
import io
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from engine.host import syscalls
from envd.wire import GUEST_ADDRESS, HOST_ADDRESS

TAP = "tap0"
# The same in every namespace, since a restored guest remembers both.
GUEST_MAC = "02:fc:00:00:00:05"
_HOST_MAC = "02:fc:00:00:00:06"

_THIS_THREAD = "/proc/thread-self/ns/net"
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_SIOCSIFHWADDR, _SIOCSARP = 0x8924, 0x8955
_TAP_WITH_VNET_HEADER, _UP, _PERMANENT = 0x5002, 0x1, 0x6
_SYSCTLS = {
    "ipv6/conf/default/disable_ipv6": "1",
    # With forwarding on and no route, a guest is told "unreachable" instead of waiting.
    "ipv4/ip_forward": "1",
    "ipv4/icmp_ratelimit": "0",
    # Neighbour tables and fragment memory are the whole host's.
    "ipv4/conf/all/arp_ignore": "2",
    "ipv4/ipfrag_low_thresh": "131072",
    "ipv4/ipfrag_high_thresh": "262144",
}


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def create(cls, tap_owner: int) -> "NetworkNamespace":
        with _returning_home():
            syscalls.unshare_network()
            for name, value in _SYSCTLS.items():
                with contextlib.suppress(FileNotFoundError):  # A host without IPv6.
                    Path("/proc/sys/net", name).write_text(value)
            _add_tap(tap_owner)
            return cls(os.open(_THIS_THREAD, os.O_RDONLY))

    @classmethod
    def of_process(cls, pid: int) -> "NetworkNamespace":
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Membership is per thread, so never await inside this block."""
        with _returning_home():
            syscalls.set_network_namespace(self._fd)
            yield

    def tcp_socket(self) -> socket.socket:
        with self.entered():
            return socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def open_tap(self) -> io.FileIO:
        with self.entered():
            return _open_tap()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


@contextlib.contextmanager
def _returning_home() -> Iterator[None]:
    home = os.open(_THIS_THREAD, os.O_RDONLY)
    try:
        yield
    finally:
        syscalls.set_network_namespace(home)
        os.close(home)


def _request(value: bytes) -> bytes:
    return struct.pack("16s24s", TAP.encode(), value)


def _open_tap() -> io.FileIO:
    with contextlib.ExitStack() as stack:
        tun = stack.enter_context(io.FileIO("/dev/net/tun", "r+"))
        fcntl.ioctl(tun, _TUNSETIFF, _request(struct.pack("H", _TAP_WITH_VNET_HEADER)))
        stack.pop_all()
    return tun


def _add_tap(owner: int) -> None:
    def ipv4(address: str) -> bytes:
        return struct.pack("HH4s8x", socket.AF_INET, 0, socket.inet_aton(address))

    def ethernet(address: str) -> bytes:
        return struct.pack("H14s", 1, bytes.fromhex(address.replace(":", "")))

    with _open_tap() as tun:
        fcntl.ioctl(tun, _TUNSETOWNER, owner)
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFHWADDR, _request(ethernet(_HOST_MAC)))
        fcntl.ioctl(control, _SIOCSIFADDR, _request(ipv4(HOST_ADDRESS)))
        fcntl.ioctl(control, _SIOCSIFNETMASK, _request(ipv4("255.255.255.252")))
        fcntl.ioctl(control, _SIOCSIFFLAGS, _request(struct.pack("H", _UP)))
        neighbour = ipv4(GUEST_ADDRESS) + ethernet(GUEST_MAC)
        fcntl.ioctl(
            control, _SIOCSARP, neighbour + struct.pack("i16x16s", _PERMANENT, TAP.encode())
        )
