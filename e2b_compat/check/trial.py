"""What a scenario works with, and how one is run."""

import contextlib
import functools
import inspect
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import e2b
import msgspec

PATIENCE_S = 300
_REFUSAL = "is not supported by e2b-compat"
_T = TypeVar("_T")


class Unsupported(Exception):
    """The SDK or the server lacks what the scenario needs."""


class Mismatch(Exception):
    pass


class Result(msgspec.Struct, frozen=True):
    outcome: Literal["pass", "fail", "unsupported"]
    detail: str = ""
    seconds: float = 0


class Trial(contextlib.ExitStack):
    """One run of a scenario, which on exit removes all that was made through it.

    Sandboxes are typed `Any`, since their types differ between SDK versions.
    """

    def __init__(self) -> None:
        super().__init__()
        self.name = f"check-{secrets.token_hex(6)}"

    def sandbox(self, *template: str, kind: Any = e2b.Sandbox, **options: Any) -> Any:
        create = getattr(kind, "create", kind)  # The first SDKs have only a constructor.
        needs(create, *options)
        options = {"timeout": 2 * PATIENCE_S, "request_timeout": PATIENCE_S, **options}
        return self.own(create(*template, **options))

    def own(self, sandbox: Any) -> Any:
        self.callback(e2b.Sandbox.kill, sandbox.sandbox_id)
        return sandbox


Scenario = Callable[[Trial], None]


def run(scenario: Scenario) -> Result:
    began = time.monotonic()
    try:
        with Trial() as trial:
            scenario(trial)
        result = Result("pass")
    except Exception as error:
        lacking = isinstance(error, Unsupported) or _REFUSAL in str(error)
        kind = "" if isinstance(error, Unsupported | Mismatch) else f"{type(error).__name__}: "
        result = Result("unsupported" if lacking else "fail", f"{kind}{error}"[:1000])
    return msgspec.structs.replace(result, seconds=round(time.monotonic() - began, 1))


def sdk(path: str, *options: str, root: Any = e2b) -> Any:
    """Look up a dotted name in the SDK.

    Raise Unsupported if the name is missing, or does not take all of `options` as parameters.
    """
    try:
        found = functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        raise Unsupported(f"this SDK has no {path}") from None
    needs(found, *options)
    return found


def needs(function: Any, *options: str) -> None:
    for option in options:
        if option not in inspect.signature(function).parameters:
            raise Unsupported(f"this SDK's {function.__name__} has no option {option}")


def expect(what: str, found: object, wanted: object = True) -> None:
    if found != wanted:
        raise Mismatch(f"{what}: got {found!r}, not {wanted!r}")


@contextlib.contextmanager
def raising(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise Mismatch(f"{what} raised no {kind.__name__}")


def until(what: str, look: Callable[[], _T], within_s: float = 60) -> _T:
    deadline = time.monotonic() + within_s
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Mismatch(f"waited {within_s} s for {what}")
        time.sleep(0.3)
    return found


def output(sandbox: Any, command: str, **options: Any) -> str:
    return str(sandbox.commands.run(command, timeout=PATIENCE_S, **options).stdout.strip())
