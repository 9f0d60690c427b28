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

from engine.host import firewall, syscalls
from envd.wire import GUEST_ADDRESS, HOST_ADDRESS

TAP = "tap0"
# The same in every namespace, since a restored guest remembers both.
GUEST_MAC = "02:fc:00:00:00:05"
_HOST_MAC = "02:fc:00:00:00:06"

IP_PKTINFO = 8

_THIS_THREAD = "/proc/thread-self/ns/net"
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_SIOCSIFHWADDR, _SIOCSARP = 0x8924, 0x8955
_TAP_WITH_VNET_HEADER, _UP, _PERMANENT = 0x5002, 0x1, 0x6
_NEW_ROUTE, _CREATE_AND_ACKNOWLEDGE, _LOCAL_TABLE = 24, 0x405, 255
_UNICAST_ON_LINK, _LOCAL_ON_HOST = (253, 1), (254, 2)  # A route's scope and type.
_SYSCTLS = {
    "ipv6/conf/default/disable_ipv6": "1",
    "ipv4/ip_forward": "0",
    "ipv4/icmp_ratelimit": "0",
    # Neighbour tables are the whole host's.
    "ipv4/conf/all/arp_ignore": "2",
}


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def create(cls, tap_owner: int, mib_per_s: int = 0) -> "NetworkNamespace":
        with _returning_home():
            syscalls.unshare_network()
            for name, value in _SYSCTLS.items():
                with contextlib.suppress(FileNotFoundError):  # A host without IPv6.
                    syscalls.write_setting(f"/proc/sys/net/{name}", value)
            _add_tap(tap_owner)
            firewall.load_namespace_rules(mib_per_s)
            _claim_every_address()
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

    def limit(self, mib_per_s: int) -> None:
        """Replace the limit that it was made with. Blocks."""
        with self.entered():
            firewall.replace_throttle(mib_per_s)

    def tcp_socket(self) -> socket.socket:
        with self.entered():
            return socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    @contextlib.contextmanager
    def listeners(self) -> Iterator[list[socket.socket]]:
        """Yield the sockets that get all of the guest's TCP, and its DNS over UDP."""
        with self.entered():
            tcp, udp = socket.socket(), socket.socket(type=socket.SOCK_DGRAM)
        with tcp, udp:
            for sock in (tcp, udp):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
            udp.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
            udp.bind(("0.0.0.0", 53))
            tcp.bind((HOST_ADDRESS, firewall.CATCH_ALL_PORT))
            tcp.listen(256)
            yield [tcp, udp]

    def open_tap(self) -> io.FileIO:
        with self.entered():
            return _open_tap()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def isolate(address: str) -> None:
    """Move this thread, and what it starts, to a namespace with only loopback and `address`."""
    syscalls.unshare_network()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, _request(struct.pack("H", _UP), "lo"))
        fcntl.ioctl(control, _SIOCSIFADDR, _request(_ipv4(address), "lo:1"))


@contextlib.contextmanager
def _returning_home() -> Iterator[None]:
    home = os.open(_THIS_THREAD, os.O_RDONLY)
    try:
        yield
    finally:
        syscalls.set_network_namespace(home)
        os.close(home)


def _request(value: bytes, device: str = TAP) -> bytes:
    return struct.pack("16s24s", device.encode(), value)


def _ipv4(address: str) -> bytes:
    return struct.pack("HH4s8x", socket.AF_INET, 0, socket.inet_aton(address))


def _open_tap() -> io.FileIO:
    with contextlib.ExitStack() as stack:
        tun = stack.enter_context(io.FileIO("/dev/net/tun", "r+"))
        fcntl.ioctl(tun, _TUNSETIFF, _request(struct.pack("H", _TAP_WITH_VNET_HEADER)))
        stack.pop_all()
    return tun


def _add_tap(owner: int) -> None:
    def ethernet(address: str) -> bytes:
        return struct.pack("H14s", 1, bytes.fromhex(address.replace(":", "")))

    with _open_tap() as tun:
        fcntl.ioctl(tun, _TUNSETOWNER, owner)
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFHWADDR, _request(ethernet(_HOST_MAC)))
        fcntl.ioctl(control, _SIOCSIFADDR, _request(_ipv4(HOST_ADDRESS)))
        fcntl.ioctl(control, _SIOCSIFNETMASK, _request(_ipv4("255.255.255.252")))
        fcntl.ioctl(control, _SIOCSIFFLAGS, _request(struct.pack("H", _UP)))
        neighbour = _ipv4(GUEST_ADDRESS) + ethernet(GUEST_MAC)
        fcntl.ioctl(
            control, _SIOCSARP, neighbour + struct.pack("i16x16s", _PERMANENT, TAP.encode())
        )


def _claim_every_address() -> None:
    """`ip route add local default`, and a narrower route that keeps the guest's address its own."""
    routes = ((GUEST_ADDRESS, 32, _UNICAST_ON_LINK), ("0.0.0.0", 0, _LOCAL_ON_HOST))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        for address, bits, kind in routes:
            route = struct.pack("8B4x", socket.AF_INET, bits, 0, 0, _LOCAL_TABLE, 3, *kind)
            route += struct.pack("HH4s", 8, 1, socket.inet_aton(address))
            route += struct.pack("HHI", 8, 4, socket.if_nametoindex(TAP))
            netlink.send(
                struct.pack("IHH8x", 16 + len(route), _NEW_ROUTE, _CREATE_AND_ACKNOWLEDGE) + route
            )
            if error := -struct.unpack_from("i", netlink.recv(4096), 16)[0]:
                raise OSError(error, os.strerror(error))
