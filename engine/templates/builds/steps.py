"""What each step of a build does."""

import asyncio
import os
import posixpath

from msgspec.structs import replace

from engine.errors import GuestRefusal, StepFailed
from engine.guest import scripts
from engine.records import Environment
from engine.store import files
from engine.store.manifest import DISK
from engine.templates.builds import builder
from engine.templates.builds.expansion import Expander
from engine.templates.builds.plans import (
    Action,
    CopyFiles,
    Run,
    SetUser,
    SetVariables,
    SetWorkdir,
    checked_variables,
)
from engine.templates.builds.stack import Stack
from envd import build_tasks, wire

# A generous estimate of how much of a disk's growth goes to filesystem metadata.
_METADATA_SHARE = 1 / 16


async def apply(stack: Stack, action: Action) -> None:
    environment = stack.environment
    action = _expanded(action, environment)
    if isinstance(action, SetVariables):
        variables = checked_variables(environment.variables | dict(action.pairs), "ENV")
        stack.environment = replace(environment, variables=variables)
        await asyncio.sleep(0)  # Hundreds in a row must not hold up the server.
        return
    context = (environment.user, environment.workdir, environment.variables)
    layer, cached = await stack.push((context, action), lambda: _perform(stack, action))
    if cached:
        stack.vm.transcript.say("CACHED")
    if isinstance(action, SetWorkdir):
        stack.environment = replace(environment, workdir=action.path)
    elif isinstance(action, SetUser):
        stack.environment = replace(environment, user=layer.user)


async def end(stack: Stack, script: str) -> None:
    async def work() -> None:
        await scripts.run_own(await stack.guest(), script)

    await stack.push(script, work)


def _expanded(action: Action, environment: Environment) -> Action:
    expand = Expander(environment.variables)
    match action:
        case SetVariables():
            return SetVariables([(expand(name), expand(value)) for name, value in action.pairs])
        case SetWorkdir():
            path = posixpath.join(environment.workdir or "/", expand(action.path))
            return SetWorkdir("/" + posixpath.normpath(path).lstrip("/"))
        case SetUser():
            return SetUser(expand(action.name))
        case CopyFiles():  # The client has already found the source's files.
            destination, owner = expand(action.destination), expand(action.owner)
            return replace(action, destination=destination, owner=owner)
    return action  # A command's shell expands its variables itself.


async def _perform(
    stack: Stack, action: Run | CopyFiles | SetWorkdir | SetUser
) -> build_tasks.Outcome | None:
    vm, environment = stack.vm, stack.environment
    match action:
        case Run():
            if failure := await scripts.run(
                await stack.guest(),
                action.command,
                vm.transcript,
                user=action.user or environment.user,
                workdir=environment.workdir,
                variables=environment.variables,
            ):
                raise StepFailed(f"failed to run command '{action.command}': {failure}")
        case CopyFiles():
            await _copy(stack, action)
        case SetUser():
            task = build_tasks.AddUser(action.name)
            return await builder.perform(await stack.guest(), task, vm.transcript)
        case SetWorkdir():
            guest = await stack.guest()
            try:
                await guest.call(wire.MakeDir(action.path, environment.user), wire.Entry)
            except GuestRefusal as refusal:
                if refusal.code != "already_exists":
                    raise StepFailed(f"cannot make the working directory: {refusal}") from None
    return None


async def _copy(stack: Stack, action: CopyFiles) -> None:
    vm, environment = stack.vm, stack.environment
    archive = stack.cache.upload(vm.owner, action.upload)
    task = build_tasks.Copy(
        action.source,
        action.destination,
        action.owner,
        action.mode,
        environment.user,
        environment.workdir,
    )
    try:
        if not archive.exists():
            raise StepFailed("its files were not uploaded")
        await builder.perform(await stack.guest(), task, vm.transcript, archive)
    except StepFailed as error:
        raise StepFailed(f"failed to copy '{action.source}': {error}") from None


async def make_room(stack: Stack, free_mib: int) -> None:
    """Grow the disk if it has less than `free_mib` free."""
    vm = stack.vm

    async def work() -> None:
        usage = await (await stack.guest()).call(wire.GetUsage(), wire.Usage)
        lacking_mib = free_mib - max(0, usage.disk_total - usage.disk_used) // 2**20
        if lacking_mib <= 0:
            return
        size = (stack.top.disk_mib + int(lacking_mib * (1 + _METADATA_SHARE)) + 128) * 2**20
        vm.transcript.say(f"Growing the disk to {size // 2**20} MiB")
        with vm.store.draft() as draft:
            await asyncio.to_thread(files.clone, stack.top.file(DISK).path, draft / DISK)
            os.truncate(draft / DISK, size)
            stack.top = await vm.store.finish(
                draft, owner=vm.owner, shape=stack.shape, parent=stack.top
            )
            vm.keep(draft.name)
        await builder.perform(await stack.guest(), build_tasks.FillDisk(size), vm.transcript)

    await stack.push(free_mib, work)
