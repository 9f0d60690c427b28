"""Running a template's scripts in a guest."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal

from engine.errors import GuestRefusal, StepFailed
from engine.guest.client import Guest, within
from envd import wire

Level = Literal["debug", "info", "warn", "error"]
SCRIPT_TIMEOUT_S = 3600
MAX_LINE_BYTES = 4096
_GRACE_S = 30  # envd enforces the timeout itself, and gets this long to report it.
_TAIL_LINES = 20
_MAX_QUOTED_CHARS = 2000


class Transcript:
    """Receives the output of scripts, and keeps its last lines."""

    def __init__(self) -> None:
        self.tail: collections.deque[bytes] = collections.deque(maxlen=_TAIL_LINES)

    def say(self, message: str, level: Level = "info") -> None:
        self.tail.append(message.encode())

    def hear(self, lines: Sequence[bytes]) -> None:
        self.tail.extend(line[:MAX_LINE_BYTES] for line in lines[-_TAIL_LINES:])

    def ending(self) -> str:
        return b"\n".join(self.tail).decode(errors="replace").strip()[-_MAX_QUOTED_CHARS:]


class Lines:
    """Cuts one stream into lines for a transcript."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript, self._partial = transcript, b""

    def feed(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) >= MAX_LINE_BYTES:  # Such as a progress bar.
            lines.append(self._partial)
            self._partial = b""
        self._transcript.hear(lines)

    def close(self) -> None:
        self.feed(b"\n" if self._partial else b"")


async def run(
    guest: Guest,
    script: str,
    transcript: Transcript,
    *,
    user: str = "root",
    workdir: str = "",
    variables: Mapping[str, str] | None = None,
    timeout_s: float | None = SCRIPT_TIMEOUT_S,
) -> str | None:
    """Run `script` in a login shell. Return a description of its failure, or None on success."""
    command = wire.Command("/bin/bash", ["-l", "-c", script], dict(variables or {}), workdir)
    start = wire.Start(command, user, timeout_ms=int(timeout_s * 1000) if timeout_s else None)
    streams = collections.defaultdict[str, Lines](lambda: Lines(transcript))
    try:
        async with (
            within(timeout_s and timeout_s + _GRACE_S),
            contextlib.aclosing(guest.follow(start)) as events,
        ):
            async for event in events:
                if isinstance(event, wire.Output):
                    streams[event.stream].feed(event.data)
    except GuestRefusal as refusal:
        return f"command failed: {refusal.code}: {refusal}"
    finally:
        for lines in streams.values():
            lines.close()
    assert isinstance(event, wire.Exited)
    if event.timed_out:
        return f"it took over the limit of {timeout_s:g} s"
    if event.out_of_memory:
        return "it was killed, as memory ran out"
    if event.signal:
        return f"it was killed by signal {event.signal}, as happens when memory runs out"
    return f"exit status {event.code}" if event.code else None


async def run_own(guest: Guest, script: str, user: str = "root") -> None:
    """Run a script of our own, whose output matters only if it fails."""
    transcript = Transcript()
    if failure := await run(guest, script, transcript, user=user):
        raise StepFailed(f"a template's script failed, {failure}: {transcript.ending()}")


async def write_files(guest: Guest, files: Mapping[str, str]) -> None:
    async def content(text: str) -> AsyncIterator[bytes]:
        yield text.encode()

    for path, text in files.items():
        await guest.write_file(wire.WriteFile(path, "root"), content(text))


async def cancel(task: asyncio.Task[object]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
