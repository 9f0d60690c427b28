"""Templates that the operator publishes to every team."""

import asyncio
import time

from msgspec.structs import replace

from engine.errors import InvalidRequest, explained
from engine.guest.scripts import Transcript
from engine.records import DEFAULT_TAG, SHARED, Template, new_build_id, new_id
from engine.store import files
from engine.store.manifest import DISK
from engine.templates.booting import Booter
from engine.templates.build_vm import BuildVms
from engine.templates.catalog import Catalog, Reference, checked_tags
from engine.util.tasks import Tasks


class Sharing:
    def __init__(self, catalog: Catalog, build_vms: BuildVms, booter: Booter, tasks: Tasks) -> None:
        self._catalog, self._build_vms = catalog, build_vms
        self._booter, self._tasks = booter, tasks
        self._turn = asyncio.Lock()

    async def publish(self, owner: str, template: str, name: str) -> Template:
        """Share a copy of a template's current build with every team, under `name`.

        It is a copy so that the owning team cannot change what the others run.
        """
        reference = Reference.parse(name)
        [tag] = checked_tags([reference.tag or DEFAULT_TAG])

        async def work() -> Template:
            async with self._turn, self._build_vms.open(SHARED, Transcript()) as vm:
                source = self._catalog.resolve(owner, template)
                build, store = source.build, vm.store
                if build.source_sandbox:
                    raise InvalidRequest(
                        f"'{template}' is a snapshot, which holds its sandbox's variables and "
                        "memory; publish a template instead"
                    )
                vm.keep(build.checkpoint_id)
                original = await store.load(build.checkpoint_id, owner, disk_only=True)
                with explained("copy the template"), store.draft() as draft:
                    await asyncio.to_thread(files.clone, original.file(DISK).path, draft / DISK)
                    await store.finish(draft, owner=SHARED, shape=build.shape, parent=original)
                    vm.keep(draft.name)
                published = self._catalog.shared(reference) or Template(
                    id=new_id(),
                    owner=SHARED,
                    name=reference.full_name,
                    created_at=time.time(),
                    builds={},
                )
                build = replace(build, id=new_build_id(), checkpoint_id=draft.name)
                booted = await self._booter.boot(vm, build, build.shape, published.id)
                build = replace(build, booted={self._booter.key(build.shape): booted.id})
                return await self._catalog.share(published, tag, build)

        return await self._tasks.complete(work())

    async def withdraw(self, name: str) -> None:
        """Stop sharing a template. Sandboxes that were made from it keep running."""

        async def work() -> None:
            async with self._turn:
                await self._catalog.unshare(Reference.parse(name))

        await self._tasks.complete(work())
