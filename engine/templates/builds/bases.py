"""What a build starts from: another template, or an image from a registry."""

import asyncio
import ssl
import tempfile
from pathlib import Path

from msgspec.structs import replace

from engine.egress import guest_trust
from engine.egress.authority import Authorities
from engine.egress.gateway.leaves import for_upstream
from engine.errors import StepFailed, TemplateNotReady
from engine.guest import scripts
from engine.host.architecture import architecture
from engine.records import BUILT_IN, BootSetup, Environment, Shape
from engine.store.manifest import DISK
from engine.templates.booting import Booter
from engine.templates.builds import builder
from engine.templates.builds.plans import Image, checked_variables
from engine.templates.builds.stack import Stack
from engine.templates.built_ins import BuiltIns
from engine.templates.catalog import Catalog
from engine.util.certificates import public_part
from engine.vm.images import debian
from envd import build_tasks

IMAGE_DISK_MIB = 32768
_PULLER = Shape(2, 512)
_HAS_IDLE_SYSTEMD = "[ -x /lib/systemd/systemd ] && [ ! -d /run/systemd/system ]"


class Bases:
    def __init__(
        self,
        built_ins: BuiltIns,
        catalog: Catalog,
        booter: Booter,
        authorities: Authorities,
        hub_mirror: str | None,
    ) -> None:
        self._built_ins, self._catalog, self.booter = built_ins, catalog, booter
        self._authorities, self._hub_mirror = authorities, hub_mirror

    async def lay(self, stack: Stack, base: Image | str) -> None:
        if isinstance(base, str):
            await self._lay_template(stack, base)
            return
        stack.environment = Environment(base.user, authority=self._authorities.current)
        try:
            variables = await self._lay_image(stack, base)
        except StepFailed as error:
            refusals = "".join(f". {each}" for each in stack.vm.refusals[:3])
            raise StepFailed(f"cannot use the image {base.name}: {error}{refusals}") from None
        await self._set_up(stack, base)
        stack.environment = replace(stack.environment, variables=variables)

    async def _lay_template(self, stack: Stack, name: str) -> None:
        vm, told = stack.vm, False
        while True:
            try:
                source = self._built_ins.resolve(vm.owner, name)
                break
            except TemplateNotReady as error:
                if not told:
                    vm.transcript.say(f"Waiting, as {error}")
                told = True
                vm.require_wanted()
                await asyncio.sleep(0.5)
        build = source.build
        with self._catalog.using(source):
            # A built-in template's bare disk lacks what its BootSetup adds.
            if source.template.owner == BUILT_IN:
                stack.top = await self.booter.checkpoint(source, build.shape)
            else:
                stack.top = await vm.store.load(build.checkpoint_id, vm.owner, disk_only=True)
            vm.keep(stack.top.id)
        stack.environment = build.environment
        stack.furnishing = BootSetup(warm_up=build.furnishing.warm_up)

    async def _lay_image(self, stack: Stack, image: Image) -> dict[str, str]:
        """Put the image on the stack, pulling it unless it is cached, and return its variables."""
        vm = stack.vm

        async def pull(*, only_check: bool = False) -> build_tasks.Outcome:
            task = build_tasks.Pull(
                *image.name,
                architecture().debian_name,
                image.login,
                self._hub_mirror,
                await asyncio.to_thread(self._trusted),
                only_check,
            )
            empty = Stack(vm, stack.cache, _PULLER, force=False)
            key = self.booter.key(_PULLER)
            await empty.push(key, lambda: _boot_empty_disk(empty), first=True, memory=True)
            stack.keys += empty.keys
            guest = await vm.start(empty.top, Environment(), None)
            outcome = await builder.perform(guest, task, vm.transcript)
            checked_variables(outcome.variables, "the image's ENV")
            return outcome

        layer, cached = await stack.push((image.name, bool(image.login)), pull, first=True)
        if cached:
            if image.login:  # The credentials may no longer be valid.
                await pull(only_check=True)
            vm.transcript.say("CACHED: the image, as it was when it was pulled")
        await vm.stop()  # None of the image's code runs in a VM that has seen credentials.
        return layer.variables

    async def _set_up(self, stack: Stack, image: Image) -> None:
        trusted = guest_trust.files(self._authorities.pem(stack.environment.authority))
        transcript = stack.vm.transcript

        gained_systemd = False

        async def work() -> None:
            nonlocal gained_systemd
            transcript.say("Preparing the image")
            guest = await stack.guest()
            await scripts.write_files(guest, trusted)
            await builder.perform(guest, build_tasks.AddUser(image.user), transcript)
            script = f"({guest_trust.INSTALL})\n{image.setup}"
            if failure := await scripts.run(guest, script, transcript, workdir="/"):
                raise StepFailed(f"cannot prepare the image, {failure}: {transcript.ending()}")
            gained_systemd = not await scripts.run(guest, _HAS_IDLE_SYSTEMD, transcript)

        await stack.push((trusted, guest_trust.INSTALL, image.user, image.setup), work)
        if gained_systemd:  # Boot again with systemd, since the steps may use it.
            await stack.vm.stop()

    def _trusted(self) -> str:
        """Return the host's trusted CAs and the gateway's CA as one PEM bundle.

        This call blocks.
        """
        hosts = map(ssl.DER_cert_to_PEM_cert, for_upstream().get_ca_certs(binary_form=True))
        return "".join(hosts) + public_part(self._authorities.pem(self._authorities.current))


async def _boot_empty_disk(stack: Stack) -> None:
    def make(disk: Path) -> None:
        with tempfile.TemporaryDirectory() as tree:
            debian.make_disk(Path(tree), disk, IMAGE_DISK_MIB)

    store = stack.vm.store
    with store.draft() as draft:
        await asyncio.to_thread(make, draft / DISK)
        stack.top = await store.finish(draft, owner=stack.vm.owner, shape=stack.shape)
        stack.vm.keep(draft.name)
    await stack.guest()
