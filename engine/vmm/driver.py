"""What the engine asks of a VMM."""

from pathlib import Path
from typing import Protocol

from engine.host.enclosure import Enclosure
from engine.records import Shape
from engine.store.manifest import Checkpoint
from envd.wire import GUEST_ADDRESS, HOST_ADDRESS

# A panic or a reboot ends the VMM, which the host then notices.
KERNEL_ARGUMENTS = (
    "quiet panic=-1 cryptomgr.notests=1 transparent_hugepage=madvise "
    f"guest_address={GUEST_ADDRESS} host_address={HOST_ADDRESS}"
)
STATE_SIZES = range(1, 16 * 1024 * 1024)
CONTROL_TIMEOUT_S = 60
SAVE_TIMEOUT_S = 600


class Driver(Protocol):
    """Drivers keep no state, so they can also drive a VMM that an earlier server started.

    Before `boot` or `restore`, the jail holds the disk and runtime drive under their names in a
    checkpoint, and before `boot` the kernel and initramfs too. The enclosure's `parts` directory
    holds all the parts.
    """

    name: str
    emulated: bool
    polls_when_frozen: bool
    overhead_mib: int

    def jail(self, directory: Path) -> Path: ...

    async def boot(self, enclosure: Enclosure, shape: Shape) -> None: ...

    async def restore(self, enclosure: Enclosure, checkpoint: Checkpoint) -> None: ...

    async def freeze(self, enclosure: Enclosure) -> None: ...

    async def thaw(self, enclosure: Enclosure) -> None:
        """Does nothing to a VM that is running."""

    async def save(
        self, enclosure: Enclosure, shape: Shape, base: Path | None, draft: Path
    ) -> None:
        """Write a frozen VM's state and memory files into `draft`.

        `base` is its memory as of its last save, restore or boot. Only changes are written, onto a
        clone of it; without it, all memory is.
        """
