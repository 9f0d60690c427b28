"""Starts what a template runs after each boot."""

import asyncio
import time

from engine.errors import StepFailed
from engine.guest import scripts
from engine.guest.client import Guest
from engine.guest.scripts import Transcript
from engine.records import Environment, Launch

READY_TIMEOUT_S = 600
BOOT_TIMEOUT_S = 180
_RETRY_S = 1
_AWAIT_BOOT = "[ ! -d /run/systemd/system ] || systemctl is-system-running --wait > /dev/null || :"
_DEFAULT_READY = "sleep 20"
# Stand-ins for `ss` and `pgrep`, which the usual ready commands need and an image may lack.
_STAND_INS = """
type ss &> /dev/null || ss() { /.runtime/bin/netstat -tuln | /.runtime/bin/grep -F -- "${*: -1} "; }
type pgrep &> /dev/null || pgrep() { /.runtime/bin/grep -sl -- "${*: -1}" /proc/[0-9]*/comm | /.runtime/bin/grep .; }
"""  # noqa: E501


async def await_boot(guest: Guest, transcript: Transcript, limit_s: float = BOOT_TIMEOUT_S) -> None:
    """Wait up to `limit_s` for systemd, if the disk has it, to start the enabled units."""
    if failure := await scripts.run(guest, _AWAIT_BOOT, transcript, workdir="/", timeout_s=limit_s):
        transcript.say(f"Going on before systemd has started every unit: {failure}", "warn")


async def start(guest: Guest, environment: Environment, transcript: Transcript) -> None:
    """Run the template's start commands, and return once its services are ready."""
    if environment.start:
        await scripts.run_own(guest, environment.start)
    if environment.launch:
        await _launch(guest, environment.launch, transcript)


async def _launch(guest: Guest, launch: Launch, transcript: Transcript) -> None:
    async def keep_running() -> None:
        if not launch.start:
            return
        transcript.say(f"Running the start command: {launch.start}")
        if failure := await scripts.run(
            guest,
            launch.start,
            transcript,
            user=launch.user,
            workdir=launch.workdir,
            timeout_s=None,
        ):
            raise StepFailed(f"the start command '{launch.start}' failed: {failure}")

    both = [
        asyncio.create_task(keep_running()),
        asyncio.create_task(_await_ready(guest, launch, transcript)),
    ]
    try:
        while not both[1].done():
            pending = [task for task in both if not task.done()]
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
    finally:
        for task in both:
            await scripts.cancel(task)  # The start command lives on without its listener.


async def _await_ready(guest: Guest, launch: Launch, transcript: Transcript) -> None:
    ready = launch.ready or _DEFAULT_READY
    transcript.say(f"Waiting for the ready command: {ready}")
    deadline = time.monotonic() + READY_TIMEOUT_S
    while failure := await scripts.run(
        guest,
        _STAND_INS + ready,
        attempt := Transcript(),
        user=launch.user,
        workdir=launch.workdir,
        timeout_s=max(_RETRY_S, deadline - time.monotonic()),
    ):
        if time.monotonic() > deadline:
            raise StepFailed(
                f"the ready command '{ready}' did not succeed within {READY_TIMEOUT_S} s; "
                f"at the last try: {failure} {attempt.ending()}".strip()
            )
        await asyncio.sleep(_RETRY_S)
