"""COMPATIBILITY.md must account for all that the installed SDK has, and name its evidence."""

import importlib.metadata
import inspect
import re
from pathlib import Path

import e2b
import e2b_code_interpreter
import pytest
from e2b.sandbox_async.commands.command import Commands as AsyncCommands
from e2b.sandbox_async.commands.pty import Pty as AsyncPty
from e2b.sandbox_async.filesystem.filesystem import Filesystem as AsyncFilesystem
from e2b.sandbox_sync.commands.command import Commands
from e2b.sandbox_sync.commands.pty import Pty
from e2b.sandbox_sync.filesystem.filesystem import Filesystem
from e2b.template.main import TemplateBuilder

from e2b_compat.check.scenarios import SCENARIOS
from tests.support.assets import NPM_CLIENT, OLD_CLIENTS, REPOSITORY

PAGE = (REPOSITORY / "COMPATIBILITY.md").read_text()
SDK = Path(e2b.__file__).parent
CLASSES = {
    "Sandbox": [e2b.Sandbox, e2b.AsyncSandbox],
    "commands": [Commands, AsyncCommands, e2b.CommandHandle, e2b.AsyncCommandHandle],
    "pty": [Pty, AsyncPty],
    "files": [Filesystem, AsyncFilesystem, e2b.WatchHandle, e2b.AsyncWatchHandle],
    "git": [e2b.Git],
    "Template": [e2b.Template, e2b.AsyncTemplate, TemplateBuilder],
    "Secret": [e2b.Secret, e2b.AsyncSecret],
    "Volume": [e2b.Volume, e2b.AsyncVolume],
    "Interpreter": [e2b_code_interpreter.Sandbox, e2b_code_interpreter.AsyncSandbox],
}


def rows(heading):
    section = PAGE.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")][1:]
    return [[cell.strip() for cell in line.strip("|").split(" | ")] for line in lines]


def named(heading):
    return {name for row in rows(heading) for name in re.findall("`(.+?)`", row[0])}


@pytest.mark.parametrize("heading", CLASSES)
def test_every_method_and_option_is_accounted_for(heading):
    names = set()
    for kind in CLASSES[heading]:
        for name in dir(kind):
            inherited = heading == "Interpreter" and hasattr(e2b.Sandbox, name)
            if name[0] != "_" and not inherited and callable(method := getattr(kind, name)):
                options = inspect.signature(method).parameters.values()
                # A git call's options are git's own, and a volume's never arrive.
                names |= {name} | {
                    each.name
                    for each in options
                    if each.default is not each.empty and heading not in ("git", "Volume")
                }
    assert len(names) > 3 and not names - named(heading) - {"request_timeout"}


def test_every_nested_create_option_and_client_option_is_accounted_for():
    nested = {*e2b.SandboxNetworkOpts.__annotations__, *e2b.SandboxLifecycle.__annotations__}
    assert not nested - named("Sandbox")
    assert not e2b.ApiParams.__annotations__.keys() - named("Client options")


def test_every_route_is_accounted_for():
    routes = set()
    for path in SDK.glob("**/api/*/*.py"):
        if found := re.search(r'"method": "(\w+)",\s+"url": f?"(.+?)"', path.read_text()):
            routes.add(f"{found[1].upper()} {re.sub('{.*?}', '{}', found[2])}")
    for path in SDK.glob("envd/*/*_connect.py"):
        routes |= set(re.findall(r'"/((?:process|filesystem)\.\w+/\w+)"', path.read_text()))
    assert len(routes) > 70 and not routes - named("Routes")


@pytest.mark.parametrize("heading", [*CLASSES, "Client options", "Routes"])
def test_every_row_names_a_test_that_runs_or_the_exact_error(heading):
    sources = [
        path.read_text()
        for path in REPOSITORY.glob("tests/**/test_*.py")
        if "soak" not in path.parts
    ]
    tests = set(
        re.findall(r"(?<!mark\.soak\n)^(?:async )?def (test_\w+)", "".join(sources), re.MULTILINE)
    )
    passing = tests | {name for name in SCENARIOS if not name.startswith("platform.")}
    product = "".join(path.read_text() for path in REPOSITORY.glob("e2b_compat/*/*.py"))
    for names, status, evidence in rows(heading):
        cited = re.findall("`(.+?)`", evidence)
        if status in ("Stub", "Refused"):
            assert cited and all(f'("{feature}")' in product for feature in cited), names
        else:
            assert status == "Supported" or status.startswith("Different: "), names
            assert cited and set(cited) <= passing, names


def test_the_tested_versions_are_named():
    versions = [importlib.metadata.version(name) for name in ("e2b", "e2b-code-interpreter")]
    versions += [each.partition("==")[2] for group in OLD_CLIENTS for each in group]
    versions += [each.rpartition("@")[2] for each in NPM_CLIENT]
    assert [version for version in versions if version not in PAGE] == []
