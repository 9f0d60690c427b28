"""Asks this machine's pip, apt and npm how they are set up. All calls here block."""

import ast
import contextlib
import functools
import os
import re
import subprocess

_PIP_DEFAULTS = (
    "from pip._internal.models.index import PyPI as index;"
    "print(index.simple_url, 'https://' + index.file_storage_domain)"
)
_URL = re.compile(r"https?://[^\s'\"\\]+")


def repository_urls() -> list[str]:
    """Return the configured and default repository URLs. They may hold credentials."""
    pip = _pip_settings()
    answers = [
        _ask("python3", "-I", "-c", _PIP_DEFAULTS),
        *(pip.get(name, "") for name in ("index-url", "extra-index-url", "find-links")),
        _ask("apt-get", "update", "--print-uris"),
        _ask("npm", "config", "get", "registry"),
        *re.findall(r"registry\"? =.*", _ask("npm", "config", "list")),
    ]
    return _URL.findall("\n".join(answers))


def pip_variables() -> dict[str, str]:
    """Return the variables that make another pip fetch from the same places as this machine's."""
    pip = _pip_settings()
    chosen = {
        name: " ".join(_URL.findall(pip.get(name, ""))) for name in ("index-url", "extra-index-url")
    }
    chosen |= {name: pip.get(name, "") for name in ("trusted-host", "proxy")}
    variables = {
        f"PIP_{name.upper().replace('-', '_')}": value for name, value in chosen.items() if value
    }
    return variables | {
        name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")
    }


def pip_trust() -> str | None:
    return _pip_settings().get("cert")


@functools.cache
def _pip_settings() -> dict[str, str]:
    lines = re.findall(
        r"^(global|install|:env:)\.([\w-]+)=(.*)$",
        _ask("python3", "-I", "-m", "pip", "config", "list"),
        re.MULTILINE,
    )
    ranked = sorted(lines, key=lambda line: ("global", "install", ":env:").index(line[0]))
    return {name: ast.literal_eval(value) for _, name, value in ranked}


def _ask(*argv: str) -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(argv, input=b"", capture_output=True, timeout=30, cwd="/")
        return result.stdout.decode(errors="replace")
    return ""
