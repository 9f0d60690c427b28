"""The `filesystem.Filesystem` service."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated

import msgspec

from e2b_compat.envd_api.entries import entry_view
from e2b_compat.envd_api.rpc import Listing, Rpc, StreamMethod, UnaryMethod
from engine import wire


class PathRequest(msgspec.Struct):
    path: str = ""
    depth: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0


class MoveRequest(msgspec.Struct):
    source: str = ""
    destination: str = ""


class WatchRequest(msgspec.Struct, rename="camel"):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class WatcherRequest(msgspec.Struct, rename="camel"):
    watcher_id: str = ""


async def get_entry(rpc: Rpc) -> object:
    return await _entry(rpc, wire.Stat((await rpc.message(PathRequest)).path, rpc.user))


async def make_dir(rpc: Rpc) -> object:
    return await _entry(rpc, wire.MakeDir((await rpc.message(PathRequest)).path, rpc.user))


async def move(rpc: Rpc) -> object:
    body = await rpc.message(MoveRequest)
    return await _entry(rpc, wire.Move(body.source, body.destination, rpc.user))


async def remove(rpc: Rpc) -> object:
    await rpc.guest.call(wire.Remove((await rpc.message(PathRequest)).path, rpc.user), wire.Done)
    return {}


async def list_dir(rpc: Rpc) -> Listing:
    body = await rpc.message(PathRequest)
    request = wire.ListDir(body.path, rpc.user, body.depth or 1)

    async def batches() -> AsyncGenerator[list[object]]:
        async with contextlib.aclosing(rpc.guest.sequence(request, wire.Entries)) as replies:
            async for reply in replies:
                yield [entry_view(entry) for entry in reply.entries]

    return Listing("entries", batches())


async def watch_dir(rpc: Rpc) -> AsyncGenerator[object]:
    request, armed = wire.Watch(await _watch_options(rpc)), False
    async with contextlib.aclosing(
        rpc.guest.sequence(request, wire.Changes, idle_s=None)
    ) as replies:
        async for reply in replies:
            if not armed:
                armed = True
                yield {"start": {}}
            for change in reply.changes:
                yield {"filesystem": _change_view(change)}


async def create_watcher(rpc: Rpc) -> object:
    created = await rpc.guest.call(
        wire.CreateWatcher(await _watch_options(rpc)), wire.WatcherCreated
    )
    return {"watcherId": created.watcher_id}


async def get_watcher_events(rpc: Rpc) -> Listing:
    request = wire.PollWatcher((await rpc.message(WatcherRequest)).watcher_id)

    async def batches() -> AsyncGenerator[list[object]]:
        async with contextlib.aclosing(rpc.guest.sequence(request, wire.Changes)) as replies:
            async for reply in replies:
                yield [_change_view(change) for change in reply.changes]

    return Listing("events", batches())


async def remove_watcher(rpc: Rpc) -> object:
    await rpc.guest.call(
        wire.RemoveWatcher((await rpc.message(WatcherRequest)).watcher_id), wire.Done
    )
    return {}


async def _entry(rpc: Rpc, request: wire.Message) -> object:
    return {"entry": entry_view(await rpc.guest.call(request, wire.Entry))}


async def _watch_options(rpc: Rpc) -> wire.WatchOptions:
    body = await rpc.message(WatchRequest)
    return wire.WatchOptions(
        body.path, rpc.user, body.recursive, body.include_entry, body.allow_network_mounts
    )


def _change_view(change: wire.Change) -> object:
    view: dict[str, object] = {"name": change.name, "type": f"EVENT_TYPE_{change.kind.upper()}"}
    if change.entry:
        view["entry"] = entry_view(change.entry)
    return view


METHODS: dict[str, UnaryMethod | StreamMethod] = {
    "Stat": get_entry,
    "MakeDir": make_dir,
    "Move": move,
    "Remove": remove,
    "ListDir": list_dir,
    "WatchDir": StreamMethod(watch_dir, {"keepalive": {}}),
    "CreateWatcher": create_watcher,
    "GetWatcherEvents": get_watcher_events,
    "RemoveWatcher": remove_watcher,
}
