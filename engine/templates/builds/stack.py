"""The layers of one build, each taken from the cache or made in the build's VM."""

import hashlib
import time
from collections.abc import Awaitable, Callable

import msgspec

from engine.guest.client import Guest
from engine.records import BootSetup, Environment, Layer, Shape
from engine.store.manifest import DISK, MEMORY, Checkpoint
from engine.store.seals import added_bytes
from engine.templates.build_vm import BuildVm
from engine.templates.builds.cache import BuildCache
from envd.build_tasks import Outcome

Work = Callable[[], Awaitable[Outcome | None]]


class Stack:
    """The layers of a build so far. `top` and `environment` are as the last step left them."""

    top: Checkpoint

    def __init__(self, vm: BuildVm, cache: BuildCache, shape: Shape, *, force: bool) -> None:
        self.vm, self.cache, self.shape, self.force = vm, cache, shape, force
        self.environment, self.furnishing = Environment(), BootSetup()
        self.keys: list[str] = []

    async def guest(self) -> Guest:
        """Return a guest whose disk is the top layer.

        A VM is started only for the first step that is not cached, and serves the later steps too.
        """
        # The VM gets no variables: each step passes its own, since they change during the build.
        bare = Environment(authority=self.environment.authority)
        is_booted = self.top.has_memory and self.top.manifest.shape == self.shape
        boot_as = None if is_booted else self.shape
        return self.vm.guest_at(self.top) or await self.vm.start(self.top, bare, boot_as)

    async def push(
        self, inputs: object, work: Work, *, first: bool = False, memory: bool = False
    ) -> tuple[Layer, bool]:
        """Add a layer from the cache, or else by running `work`.

        Return the layer, and whether it was cached.
        """
        self.vm.require_wanted()
        below = None if first else self.top
        described = (self.vm.owner, below and below.id, inputs)
        key = hashlib.sha256(msgspec.json.encode(described)).hexdigest()
        self.keys.append(key)
        if not self.force and (found := await self.cache.find(key)):
            layer, self.top = found
            self.vm.keep(self.top.id)
            return layer, True
        outcome = await work() or Outcome()
        self.top = await self.vm.save(memory=memory)
        size = added_bytes(self.top.file(DISK).seal, below.file(DISK).seal if below else None)
        layer = Layer(
            id=key,
            owner=self.vm.owner,
            checkpoint_id=self.top.id,
            added_bytes=size + (added_bytes(self.top.file(MEMORY).seal, None) if memory else 0),
            used_at=time.time(),
            depth=len(self.keys),
            variables=outcome.variables,
            user=outcome.user,
        )
        await self.cache.add(layer)
        return layer, False
