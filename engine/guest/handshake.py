"""The calls made to a guest just after it starts, and just before it is saved."""

import asyncio
import os
import time
from collections.abc import Mapping

from engine.egress import guest_trust
from engine.errors import EngineError, GuestUnavailable, HostError
from engine.guest import host_keys
from engine.guest.client import Guest, within
from engine.records import Environment
from envd import wire

_RETRY_S = 0.05
_CLOCK_TOLERANCE_S = 0.25
_HELLO_TIMEOUT_S = 10
_SYNC_TIMEOUT_S = 30


def identity(
    environment: Environment,
    sandbox_id: str = "",
    extra: Mapping[str, str] | None = None,
    key_seed: bytes | None = None,
) -> wire.Identity:
    variables = {"SHELL": "/bin/bash", **guest_trust.VARIABLES}
    variables |= {**environment.variables, **(extra or {})}
    host_key = host_keys.from_seed(key_seed) if key_seed else None
    return wire.Identity(sandbox_id, variables, environment.user, environment.workdir, host_key)


async def introduce(guest: Guest, identity: wire.Identity, timeout_s: float) -> None:
    """Wait for envd, and give it the time, fresh entropy and its identity."""
    async with within(timeout_s):
        while True:
            try:
                # Connect first, so that the time is fresh when it is sent.
                await guest.preconnect()
                sent = time.monotonic()
                await guest.call(wire.Init(identity, time.time_ns(), os.urandom(64)), wire.Greeting)
                break
            except GuestUnavailable:
                if guest.ended:
                    raise HostError("the VM ended while it was starting") from None
                await asyncio.sleep(_RETRY_S)
        if time.monotonic() - sent > _CLOCK_TOLERANCE_S:  # The time was old when it arrived.
            await set_clock(guest)


async def set_clock(guest: Guest) -> None:
    await guest.call(wire.SetClock(time.time_ns()), wire.Done, _HELLO_TIMEOUT_S)


async def flush(guest: Guest) -> bool:
    """Ask the guest to write out its files within a time limit, and return whether it did."""
    try:
        await guest.call(wire.Hello(), wire.Greeting, _HELLO_TIMEOUT_S)
        await guest.call(wire.Sync(), wire.Done, _SYNC_TIMEOUT_S)
    except EngineError:
        return False
    return True
