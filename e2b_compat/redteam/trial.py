"""One attempt at a class of bypass: what it works with, and what it found."""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
from e2b import Sandbox, Secret

from e2b_compat import egress_log
from e2b_compat.redteam import guests
from e2b_compat.redteam.internet.world import Internet

_PATIENCE_S = 300
Changes = Mapping[str, str | bool | list[str]]


class Target(Protocol):
    """The server under attack. The SDK's variables point at it."""

    @property
    def data(self) -> Path: ...

    @property
    def log(self) -> Path: ...

    def run_with(self, changes: Changes) -> None:
        """Have it run with these changes to its settings, and no others."""

    def restart(self) -> None: ...

    def gateway_pid(self) -> int | None: ...


class Outcome(msgspec.Struct):
    name: str
    attempt: str
    held: bool
    control_passed: bool
    problems: list[str]
    seconds: float


class Trial:
    def __init__(self, target: Target, internet: Internet) -> None:
        self.target, self.internet = target, internet
        self.leaks: list[str] = []
        self.failed_controls: list[str] = []
        self.has_judged = self.has_controlled = False

    def guest(self, network: Any = None, **changes: str | bool | list[str]) -> Sandbox:
        """Start a sandbox, on a server with these `changes` to its settings."""
        self.target.run_with(changes)
        return guests.guest(network)

    def secret(self, value: str = guests.CANARY) -> str:
        """Store a secret named `key`, and return its placeholder."""
        return Secret.fill(Secret.create("key", value))

    def never(self, what: str, evidence: object) -> None:
        """Report a leak, if there is any `evidence` of it."""
        self.has_judged = True
        if evidence:
            self.leaks.append(f"leak: {what}" + _quoted(evidence))

    def control(self, what: str, passed: object, seen: object = True) -> None:
        """Require that something allowed has worked. A dead network would pass every other test."""
        self.has_controlled = True
        if not passed:
            self.failed_controls.append(f"failed control: {what}" + _quoted(seen))

    def expect(self, what: str, seen: object, wanted: object) -> None:
        self.control(what, seen == wanted, seen)

    def greeted(self, *replies: str, times: int = 1) -> None:
        greetings = sum(reply.count("says hello") for reply in replies)
        self.control("the allowed site answers", greetings == times, replies)

    def audited(self, sandbox: Sandbox, *reasons: str) -> None:
        """Require that the attempts came as far as the gateway, and that it says why it refused."""
        logged = {each.reason for each in egress_log(sandbox) if not each.allowed}
        self.control(f"the audit log has {', '.join(reasons)}", logged >= set(reasons), logged)

    def wait_for(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited in vain until {what}")
            time.sleep(0.05)


Attempt = Callable[[Trial], None]


def run(attempt: Attempt, target: Target, internet: Internet) -> Outcome:
    """An attempt that breaks off has shown nothing, so it neither holds nor passes its control."""
    trial, began, broken = Trial(target, internet), time.monotonic(), []
    try:
        clear()
        internet.reset()
        attempt(trial)
    except Exception as error:
        broken = [f"broke off: {type(error).__name__}: {str(error)[:500]}"]
    return Outcome(
        name=attempt.__name__,
        attempt=attempt.__doc__ or "",
        held=trial.has_judged and not (trial.leaks or broken),
        control_passed=trial.has_controlled and not (trial.failed_controls or broken),
        problems=[*trial.leaks, *trial.failed_controls, *broken],
        seconds=round(time.monotonic() - began, 1),
    )


def clear() -> None:
    """Remove what an earlier attempt has left."""
    for sandbox in Sandbox.list().next_items():
        Sandbox.kill(sandbox.sandbox_id)
    Secret.destroy("key")


def clear_quietly() -> None:
    """Spare a server that is about to stop the work of saving its sandboxes."""
    with contextlib.suppress(Exception):
        clear()


def _quoted(seen: object) -> str:
    """A guest's words are escaped, since they end up on a terminal."""
    return "" if seen is True else f": {seen!r:.500}"
