"""How much of the host's memory a VM takes, and how much there is for VMs."""

from engine.host import hardware
from engine.records import Shape
from engine.vm.drivers.driver import Driver

_MIB_PER_MIB_OF_TABLES = 256  # The host's page tables and KVM's, for pages of 4 KiB.
_HOST_MIB, _HOST_SHARE = 512, 1 / 32  # Kept for the host and the server.


def for_guests_mib() -> int:
    total = hardware.memory_mib()
    return total - _HOST_MIB - int(total * _HOST_SHARE)


def needed_mib(shape: Shape, driver: Driver) -> int:
    """Return the most memory that a VM can use, apart from cache that the host can take back."""
    return _with_tables(shape) + driver.own_mib


def allowed_mib(shape: Shape, driver: Driver) -> int:
    return _with_tables(shape) + driver.overhead_mib


def _with_tables(shape: Shape) -> int:
    return shape.memory_mib + shape.memory_mib // _MIB_PER_MIB_OF_TABLES
