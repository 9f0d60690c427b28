"""Keeps the modules and names of earlier releases working.

Nothing is imported until it is asked for, because the client shim must load no server code.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

_MODULES = {
    "e2b_compat.built_ins": "e2b_compat.services.recipes",
    "e2b_compat.cli.tables": "e2b_compat.tables",
    "e2b_compat.credentials": "e2b_compat.services.credentials",
    "e2b_compat.gaps": "e2b_compat.services.gaps",
    "e2b_compat.hangups": "e2b_compat.server.hangups",
    "e2b_compat.logs": "e2b_compat.server.logs",
    "e2b_compat.metrics": "e2b_compat.services.metrics",
    "e2b_compat.reach": "e2b_compat.services.reach",
    "e2b_compat.router": "e2b_compat.server.router",
    "e2b_compat.teams": "e2b_compat.services.teams",
    "e2b_compat.tls": "e2b_compat.server.tls",
}


class _OldPaths:
    """An import finder and loader. It does without `importlib.abc`, which is slow to import."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, cast(Any, self)) if name in _MODULES else None

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in sys.modules once this has run.
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


def names_from(module: str, *names: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package that used to be a module with these names."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module.rpartition('.')[0]!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module), name)

    return find


sys.meta_path.append(_OldPaths())
