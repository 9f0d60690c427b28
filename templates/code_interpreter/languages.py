"""What differs between languages: how a kernel starts, and how it is given a variable."""

import base64
import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ALIASES = {"js": "javascript", "ts": "typescript"}
# Runs one of our modules without setting PYTHONPATH or reordering the kernel's own path.
_RUN = (
    f"import runpy, sys; sys.path.append({str(Path(__file__).parents[1])!r});"
    "runpy.run_module('code_interpreter.' + sys.argv.pop(1), run_name='__main__')"
)


class Language(NamedTuple):
    """How to start a language's kernel, and how to set an environment variable in it.

    `assign` returns code that sets the variable, or removes it if the value is None.
    """

    argv: list[str]
    assign: Callable[[str, str | None], str]


def _python(name: str, value: str | None) -> str:
    environ = "__import__('os').environ"
    return f"{environ}.pop({name!r}, None)" if value is None else f"{environ}[{name!r}] = {value!r}"


def _javascript(name: str, value: str | None) -> str:
    slot = f"process.env[{json.dumps(name)}]"
    return f"delete {slot};" if value is None else f"{slot} = {json.dumps(value)};"


def _bash(name: str, value: str | None) -> str:
    if not (name.isascii() and name.isidentifier()):
        return ":"  # A shell variable cannot have this name.
    if value is None:
        return f"unset {name}"
    # Escaped and in short lines, since the kernel types it into a terminal.
    escaped = [f"\\x{byte:02x}" for byte in value.encode()]
    pieces = ("".join(escaped[at : at + 500]) for at in range(0, len(escaped), 500))
    return "\n".join([f"export {shlex.quote(name)}=", *(f"{name}+=$'{piece}'" for piece in pieces)])


def _r(name: str, value: str | None) -> str:
    def text(plain: str) -> str:
        return f"intToUtf8(c({','.join(str(ord(each)) for each in plain)}))"

    if value is None:
        return f"Sys.unsetenv({text(name)})"
    return f"do.call(Sys.setenv, setNames(list({text(value)}), {text(name)}))"


def _java(name: str, value: str | None) -> str:
    # JavaEvaluator reads these lines itself. Compiling a statement for each would take seconds.
    fields = [name] if value is None else [name, value]
    return " ".join(["%variable", *(base64.b64encode(each.encode()).decode() for each in fields)])


_CONNECT = ["-f", "{connection_file}"]
LANGUAGES = {
    "python": Language([sys.executable, "-P", "-c", _RUN, "python_kernel", *_CONNECT], _python),
    "javascript": Language(
        [sys.executable, "-P", "-c", _RUN, "bridge", "javascript", *_CONNECT], _javascript
    ),
    "bash": Language([sys.executable, "-P", "-m", "bash_kernel", *_CONNECT], _bash),
    "r": Language(["R", "--no-echo", "-e", "IRkernel::main()", "--args", "{connection_file}"], _r),
    "java": Language([sys.executable, "-P", "-c", _RUN, "bridge", "java", *_CONNECT], _java),
}


def kernel_language(language: str) -> str:
    return "javascript" if language == "typescript" else language
