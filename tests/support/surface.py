"""Describes what a program can use of the checkout in the working directory.

Run as a script, it prints that as JSON. It imports nothing from the tests, so that it also runs on
an earlier release.
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import sys
import textwrap
from pathlib import Path

_SOURCES = ("engine/**/*.py", "e2b_compat/**/*.py", "envd/wire.py", "envd/build_tasks.py")


def parameters(thing):
    """Return each parameter's name, its kind, and whether it is required."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, each.default is each.empty] for each in found]


def members(kind):
    """Return a class's public methods and fields, and the attributes that its methods set."""
    names = set()
    for each in kind.__mro__:
        if each.__module__.startswith(("engine", "e2b_compat", "envd")):
            source = ast.parse(textwrap.dedent(inspect.getsource(each)))
            names |= {*vars(each), *getattr(each, "__annotations__", ())}
            names |= {
                node.attr
                for node in ast.walk(source)
                if isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and getattr(node.value, "id", None) == "self"
            }
    return {name for name in names if not name.startswith("_")}


def is_async(thing):
    return inspect.iscoroutinefunction(inspect.unwrap(thing)) if callable(thing) else False


def _defined_in(path, module):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            yield from (each.id for each in stored if isinstance(each.ctx, ast.Store))
        elif hasattr(node, "name"):
            yield node.name
    yield from getattr(module, "__all__", ())


def _describe(thing):
    return {"parameters": parameters(thing), "async": is_async(thing)}


def names():
    """Map each module to its public names, and each name to its signature and members."""
    found = {}
    for path in sorted(path for pattern in _SOURCES for path in Path().glob(pattern)):
        title = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        if "._" in title:
            continue
        module, found[title] = importlib.import_module(title), {}
        for name in _defined_in(path, module):
            if not name.startswith("_") and hasattr(module, name):
                thing = getattr(module, name)
                inside = members(thing) if inspect.isclass(thing) else ()
                found[title][name] = _describe(thing) | {
                    "members": {each: _describe(getattr(thing, each, None)) for each in inside}
                }
    return found


def flags(parser=None, command="e2b-compat"):
    """Every command, with each of its flags and positional arguments."""
    parser = parser or importlib.import_module("e2b_compat.cli.main")._parser()
    found = [command]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                found += flags(child, f"{command} {name}")
        else:
            found += [f"{command} {each}" for each in action.option_strings or [action.dest]]
    return found


def routes():
    control = importlib.import_module("e2b_compat.control.routes")
    found = [
        f"{method} {re.sub('{.*?}', '{}', path)}"
        for methods, path, _ in (*control.TEAM_ROUTES, *control.OPERATOR_ROUTES)
        for method in methods.split()
    ]
    for service in ("process", "filesystem"):
        methods = importlib.import_module(f"e2b_compat.envd_api.{service}").METHODS
        found += [f"{service}/{name}" for name in methods]
    return found


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    described = {"names": names(), "flags": flags(), "routes": routes()}
    print(json.dumps(described | {"home": sys.modules["engine"].__file__}))
