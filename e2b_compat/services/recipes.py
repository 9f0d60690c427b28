"""Reads the recipes of the built-in templates."""

import functools
import tomllib
from pathlib import Path
from typing import Any

import msgspec

import templates
from engine import Recipe

_HOME = Path(templates.__file__).parent


def load_recipe(name: str) -> Recipe:
    return msgspec.convert(_read(name), Recipe)


@functools.cache
def image_setup() -> str:
    return "".join((_HOME / name).read_text() for name in ("image-setup.sh", "daemon-setup.sh"))


@functools.cache
def build_ending() -> str:
    return (_HOME / "build-ending.sh").read_text()


def _read(name: str) -> dict[str, Any]:
    fields = tomllib.loads((_HOME / f"{name}.toml").read_text())
    for kind in ("setup_files", "boot_files"):
        fields[kind] = {
            f"{target}/{path.name}" if "*" in pattern else target: path.read_text()
            for target, pattern in fields.get(kind, {}).items()
            for path in sorted(_HOME.glob(pattern))
        }
    if "extends" not in fields:
        return fields
    parent = _read(fields.pop("extends"))
    joined = {name: parent[name] + fields[name] for name in ("packages", "setup")}
    return parent | fields | joined | {"setup_files": parent["setup_files"] | fields["setup_files"]}
