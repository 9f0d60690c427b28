"""The VMs that templates are made in. None of them ever becomes a sandbox."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable

from engine.egress.authority import Authorities
from engine.egress.messages import Decision, Plan
from engine.egress.supervisor import Tenancy
from engine.errors import EngineError, GuestUnresponsive, ShuttingDown, StoreFull
from engine.guest import handshake, services
from engine.guest.client import Guest
from engine.guest.scripts import Transcript
from engine.records import BUILT_IN, Egress, Environment, Shape
from engine.store.checkpoints import CheckpointStore
from engine.store.manifest import Checkpoint
from engine.vm.machine import Machine
from engine.vm.machines import Machines


class BuildVms:
    def __init__(
        self,
        machines: Machines,
        store: CheckpointStore,
        authorities: Authorities,
        collect_garbage: Callable[[], None],
    ) -> None:
        self.machines, self.store, self.authorities = machines, store, authorities
        self.collect_garbage = collect_garbage
        self._open: set[BuildVm] = set()
        self._closed = False

    @contextlib.asynccontextmanager
    async def open(self, owner: str, transcript: Transcript) -> AsyncIterator["BuildVm"]:
        if self._closed:
            raise _stopping()
        vm = BuildVm(self, owner, transcript)
        self._open.add(vm)
        try:
            with vm.pins:
                yield vm
        finally:
            await vm.stop()
            self._open.discard(vm)
            self.collect_garbage()

    def close(self) -> None:
        self._closed = True
        for vm in self._open:
            vm.abort(_stopping())


class BuildVm:
    """Runs the VMs of one build, one at a time, with the default egress policy.

    The checkpoints that it saves are pinned until it is closed. Stop its work with `abort`, since
    cancelling the task could leave a VM half made.
    """

    def __init__(self, build_vms: BuildVms, owner: str, transcript: Transcript) -> None:
        self.owner, self.transcript, self.store = owner, transcript, build_vms.store
        self.pins = contextlib.ExitStack()
        self.refusals: list[str] = []
        self._machines, self._authorities = build_vms.machines, build_vms.authorities
        self._machine: Machine | None = None
        self._aborted: EngineError | None = None

    def keep(self, *checkpoint_ids: str) -> None:
        self.pins.enter_context(self.store.pinned(*checkpoint_ids))

    def abort(self, reason: EngineError) -> None:
        self._aborted = self._aborted or reason
        if self._machine:
            self._machine.guest.close(reason)

    def require_wanted(self) -> None:
        if self._aborted:
            raise self._aborted

    async def start(
        self, source: Checkpoint, environment: Environment, boot_as: Shape | None
    ) -> Guest:
        """Stop the current VM, and start a new one from `source`.

        The new VM boots in the shape `boot_as`. If that is None, `source` is restored instead.
        """
        await self.stop()
        self.require_wanted()
        plan = Plan(Egress(), {}, self._authorities.pem(environment.authority))
        tenancy = None if self.owner == BUILT_IN else Tenancy(self.owner, lambda: plan, self._audit)
        identity = handshake.identity(environment, key_seed=os.urandom(32))
        self._machine = await self._machines.start(source, identity, tenancy, boot_as=boot_as)
        self._machine.on_stall = self._machine.on_damage = self._on_full_disk
        self.require_wanted()
        guest = self._machine.guest
        if boot_as:
            await services.await_boot(guest, self.transcript)
        return guest

    def guest_at(self, source: Checkpoint) -> Guest | None:
        """Return the current guest if it was last started from or saved as `source`, else None."""
        parent = self._machine.parent if self._machine else None
        return self._machine.guest if self._machine and parent and parent.id == source.id else None

    async def save(self, *, memory: bool, template: bool = False) -> Checkpoint:
        """Save the VM as a checkpoint. A save with memory also ends the VM."""
        assert self._machine
        flushed = await handshake.flush(self._machine.guest)
        self.require_wanted()
        if not flushed:
            raise GuestUnresponsive("the VM has ended, or its daemon no longer answers")
        # Close idle connections now, or each sandbox would spend its first moments dropping them.
        if memory:
            await self._machine.guest.hang_up()
        saving = self._machines.checkpoint(
            self._machine, self.owner, memory=memory, keep_frozen=memory, template=template
        )
        async with saving as checkpoint:
            self.keep(checkpoint.id)
        if memory:
            await self.stop()
        return checkpoint

    async def stop(self) -> None:
        machine, self._machine = self._machine, None
        if machine:
            await self._machines.destroy(machine)

    def _on_full_disk(self) -> None:
        """Abort the build. It can be tried again, so it gives its space back instead of waiting."""
        self.abort(StoreFull("the server's disk is too full for this build"))

    def _audit(self, decision: Decision) -> None:
        target = decision.name or decision.address
        refusal = f"The gateway refused {target}: {decision.detail or decision.reason}"
        if not decision.allowed and refusal not in self.refusals and len(self.refusals) < 20:
            self.refusals.append(refusal)
            self.transcript.say(refusal, "warn")


def _stopping() -> EngineError:
    return ShuttingDown("the server is stopping")
