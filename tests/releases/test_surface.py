"""A program that was written against an earlier release finds all that it used."""

import importlib
import inspect
import json
import subprocess
import sys

import pytest

from tests.support import releases, surface
from tests.support.assets import REPOSITORY


@pytest.fixture(scope="module", params=releases.RELEASES)
def released(request, tmp_path_factory):
    home = releases.check_out(request.param, tmp_path_factory.mktemp("release"))
    found = json.loads(subprocess.check_output([sys.executable, surface.__file__], cwd=home))
    assert found["home"].startswith(str(home))
    return found


def breaks(then, thing):
    """Say how a call that matched the released signature would fail now, if it would."""
    if then["parameters"] is None:
        return None
    if then["async"] != surface.is_async(thing):
        return "it has changed between sync and async"
    function = thing.__init__ if inspect.isclass(thing) else thing
    renamed = getattr(function, "old_keywords", {})
    before = [[renamed.get(name, name), *rest] for name, *rest in then["parameters"]]
    now = surface.parameters(thing) or []
    positional = [name for name, kind, _ in before if "POSITIONAL" in kind]
    if [name for name, kind, _ in now if "POSITIONAL" in kind][: len(positional)] != positional:
        return f"its positional parameters were {positional}"
    if lost := {name for name, _, _ in before} - {name for name, _, _ in now}:
        return f"it no longer takes {lost}"
    required = [{name for name, _, needed in each if needed} for each in (before, now)]
    return f"it now needs {required[1] - required[0]}" if required[1] - required[0] else None


def problems_of(module, name, then):
    if not hasattr(module, name):
        yield name, "it is gone"
        return
    thing = getattr(module, name)
    yield name, breaks(then, thing)
    present = surface.members(thing) if then["members"] else ()
    for member, described in then["members"].items():
        problem = breaks(described, getattr(thing, member, None))
        yield f"{name}.{member}", problem if member in present else "it is gone"


def test_every_released_name_imports_and_takes_the_same_arguments(released):
    assert len(released["names"]) > 100
    assert [
        f"{title}.{what}: {problem}"
        for title, names in released["names"].items()
        for module in [importlib.import_module(title)]
        for name, then in names.items()
        for what, problem in problems_of(module, name, then)
        if problem
    ] == []


def test_every_released_command_flag_and_route_is_still_there(released):
    assert len(released["flags"]) > 100 and len(released["routes"]) > 70
    assert not set(released["flags"]) - set(surface.flags())
    assert not set(released["routes"]) - set(surface.routes())


@pytest.mark.parametrize(
    "today", [lambda b, a, c=0: 0, lambda a, c=0: 0, lambda a, b, c: 0, lambda a, b, c=0, *, d: 0]
)
def test_a_changed_signature_is_noticed(today):
    then = {"parameters": surface.parameters(lambda a, b, c=0: 0), "async": False}
    assert breaks(then, today) and not breaks(then, lambda a, b, c=0, d=0: 0)


def test_old_paths_and_keywords_lead_to_todays_objects():
    program = """
import sys, e2b_compat
assert "engine" not in sys.modules
import e2b_compat.tls, engine.vmm.qemu, engine.vm.drivers.qemu, e2b_compat.server.tls
from e2b_compat.server import serve
from engine.workshop import Workshop
assert e2b_compat.tls is e2b_compat.server.tls and engine.vmm.qemu is engine.vm.drivers.qemu
assert Workshop(fleet=1, store=2, authorities=3, collect_garbage=4).fleet == 1
"""
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
