"""Substitutes variables as a Dockerfile does. Nothing is run, and other text stays as it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.errors import InvalidRequest

MAX_VARIABLE_BYTES = 128 * 1024 - 2  # The kernel's limit, less "=" and NUL.
_MAX_WORK = 4_000_000  # Characters copied or compared for one step.
_MAX_PATTERN_CHARS = 1000
_PATTERN_COST = 1000  # The work charged for compiling each character of a pattern.
_NAME = "[A-Za-z_][A-Za-z0-9_]*+"
_TOKEN = re.compile(
    rf"\$(?P<bare>{_NAME})|\$\{{(?P<name>{_NAME})(?P<operator>\}}|:?[-+?]|##?|%%?|//?)"
    r"|\\[$}/*?\\]|[^$\\}/]+|.",
    re.DOTALL,
)
_LOGIN_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "USER": "root",
}


@dataclass
class _Open:
    """A `${` whose `}` is yet to come."""

    name: str
    operator: str
    parts: list[str] = field(default_factory=list)
    slash_at: int | None = None  # Where a replacement begins.

    @property
    def in_pattern(self) -> bool:
        return self.operator[0] in "#%/" and self.slash_at is None


class Expander:
    """Expands variables in the fields of one step, which share one limit on the work done."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._work = 0

    def __call__(self, text: str) -> str:
        stack, position = [_Open("", " ")], 0
        while token := _TOKEN.match(text, position):
            top, piece, position = stack[-1], token[0], token.end()
            if token["bare"] or token["operator"] == "}":
                piece = self._look_up(token["bare"] or token["name"]) or ""
            elif token["operator"]:
                stack.append(_Open(token["name"], token["operator"]))
                continue
            elif piece == "}" and top.name:
                piece = self._close(stack.pop())
            elif piece == "/" and top.operator[0] == "/" and top.slash_at is None:
                top.slash_at = len(top.parts)
            elif piece == "\\$" or (top.name and piece in ("\\}", "\\/")):
                piece = piece[1]
            elif piece == "\\\\" and not top.in_pattern:
                piece, position = "\\", position - 1  # The second backslash may escape a dollar.
            self._spend(len(piece))
            stack[-1].parts.append(piece)
        unclosed = (["${", each.name, each.operator, *each.parts] for each in stack[1:])
        result = "".join([*stack[0].parts, *("".join(each) for each in unclosed)])
        if len(result) > MAX_VARIABLE_BYTES:
            raise InvalidRequest(f"a variable is over the limit of {MAX_VARIABLE_BYTES} bytes")
        return result

    def _look_up(self, name: str) -> str | None:
        return self._variables.get(name, _LOGIN_VARIABLES.get(name))

    def _close(self, done: _Open) -> str:
        found, operator = self._look_up(done.name), done.operator
        value = found or ""
        word = "".join(done.parts[: done.slash_at])
        is_set = bool(value) if operator[0] == ":" else found is not None
        match operator[-1]:
            case "-":
                return value if is_set else word
            case "+":
                return word if is_set else ""
            case "?" if not is_set:
                raise InvalidRequest(f"{done.name}: {word[:200] or 'it is not set, or empty'}")
            case "?":
                return value
        if len(word) > _MAX_PATTERN_CHARS:
            raise InvalidRequest(f"a pattern is over the limit of {_MAX_PATTERN_CHARS} characters")
        self._spend((len(value) + _PATTERN_COST) * (len(word) + 1))
        pattern, longest = re.findall(r"\\[*?\\]|.", word, re.DOTALL), len(operator) == 2
        if operator[0] == "#":
            return _without_prefix(value, pattern, longest)
        if operator[0] == "%":
            return _without_prefix(value[::-1], pattern[::-1], longest)[::-1]
        replacement = "" if done.slash_at is None else "".join(done.parts[done.slash_at + 1 :])
        return self._replaced(value, pattern, replacement, everywhere=longest)

    def _replaced(self, value: str, pattern: list[str], new: str, *, everywhere: bool) -> str:
        finder, parts, position = _compile(pattern, longest=True, skipping=True), [], 0
        while pattern and (found := finder.match(value, position)):
            self._spend(len(new) + 20)
            parts += [value[position : found.start("first")], new]
            position = found.end()
            if not everywhere or position == len(value):
                break
        return "".join([*parts, value[position:]])

    def _spend(self, characters: int) -> None:
        self._work += characters
        if self._work > _MAX_WORK:
            raise InvalidRequest(
                f"a step's substitutions are over the limit of {_MAX_WORK} characters of work"
            )


def expand(value: str, variables: Mapping[str, str]) -> str:
    return Expander(variables)(value)


def _without_prefix(value: str, pattern: list[str], longest: bool) -> str:
    found = _compile(pattern, longest=longest, skipping=False).match(value)
    return value[found.end() :] if found else value


def _compile(pattern: list[str], *, longest: bool, skipping: bool) -> re.Pattern[str]:
    """Compile a shell pattern into a regular expression.

    Each part between stars, except the last, commits to its first match, so it never backtracks.
    """
    parts = [""]
    for each in pattern:
        if each == "*":
            parts.append("")
        else:
            parts[-1] += "." if each == "?" else re.escape(each[-1])
    first, *rest = parts
    pieces = [f"(?>.*?(?P<first>{first}))" if skipping else first]
    pieces += [f"(?>.*?{each})" for each in rest[:-1]]
    pieces += [f".*{'' if longest else '?'}{each}" for each in rest[-1:]]
    return re.compile("".join(pieces), re.DOTALL)
