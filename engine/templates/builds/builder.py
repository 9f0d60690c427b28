"""Runs one task of `envd.builder` inside a guest."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from engine.errors import GuestRefusal, StepFailed
from engine.guest import scripts
from engine.guest.client import Guest, within
from engine.guest.scripts import SCRIPT_TIMEOUT_S, Lines, Transcript
from engine.util.tasks import watched
from envd import build_tasks, wire

_MAX_OUTCOME_BYTES = _CHUNK = 1024 * 1024


async def perform(
    guest: Guest, task: build_tasks.Task, transcript: Transcript, archive: Path | None = None
) -> build_tasks.Outcome:
    start = wire.Start(wire.Command(build_tasks.PROGRAM, cwd="/"), "root", stdin=True)
    output, lines = b"", Lines(transcript)
    async with within(SCRIPT_TIMEOUT_S), contextlib.AsyncExitStack() as stack:
        events = await stack.enter_async_context(contextlib.aclosing(guest.follow(start)))
        async for event in events:
            if isinstance(event, wire.Started):
                feeding = watched(_feed(guest, event.pid, task, archive))
                stack.push_async_callback(scripts.cancel, feeding)
            elif isinstance(event, wire.Output) and event.stream == "stdout":
                output = (output + event.data)[:_MAX_OUTCOME_BYTES]
            elif isinstance(event, wire.Output):
                lines.feed(event.data)
    lines.close()
    try:
        outcome = msgspec.json.decode(output, type=build_tasks.Outcome)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise StepFailed("the builder in the VM ended early, as when memory runs out") from None
    if outcome.error:
        raise StepFailed(outcome.error[:4000])
    return outcome


async def _feed(guest: Guest, pid: int, task: build_tasks.Task, archive: Path | None) -> None:
    process = wire.Selector(pid)
    # The builder has stopped reading, and its outcome says why.
    with contextlib.suppress(GuestRefusal):
        try:
            await guest.call(wire.WriteInput(process, msgspec.json.encode(task) + b"\n"), wire.Done)
            if archive:
                with archive.open("rb") as file:
                    while data := await asyncio.to_thread(file.read, _CHUNK):
                        await guest.call(wire.WriteInput(process, data), wire.Done)
        except OSError:
            await guest.call(wire.Signal(process, 9), wire.Done)
        await guest.call(wire.CloseStdin(process), wire.Done)
