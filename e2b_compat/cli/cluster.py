"""Commands for a cluster: its two roles, joining it, and its nodes."""

import importlib
import importlib.util
import os
import sys
import time
from argparse import Namespace
from typing import Any

from e2b_compat.cli.operator import Operator, segment, show
from e2b_compat.cli.parsing import Commands, add_command, add_group
from e2b_compat.server import hangups
from e2b_compat.settings import Settings, UsageError

_EXTRA = ("asyncpg", "obstore", "zstandard")
_POLL_S = 0.5
_OBEYING_S = 10  # A node that is in service obeys within a second or two.
_IN_SERVICE = ("open", "cordoned", "draining", "drained")
_COLUMNS = ("name", "state", "sandboxes", "load", "free_memory_mib", "free_disk_mib", "address")


def add_commands(commands: Commands) -> None:
    for name, action, text in (
        ("node", _node, "run sandboxes for a cluster, as root"),
        ("front", _front, "serve a cluster's clients"),
        ("join", _join, "move this stopped server's data into an empty cluster, as root"),
    ):
        add_command(commands, name, action, text, settings=True, json=False)
    nodes = add_group(commands, "nodes", "list, cordon and drain a cluster's nodes")
    add_command(nodes, "list", _list, "list nodes")
    drain = add_command(nodes, "drain", _drain, "move a node's sandboxes to the others, and wait")
    drain.add_argument("--no-wait", action="store_true", help="return at once")
    text = "give up a node that does not answer; its running sandboxes are lost"
    for parser in (
        drain,
        add_command(nodes, "cordon", _cordon, "give a node no new sandboxes"),
        add_command(nodes, "uncordon", _uncordon, "open a cordoned or drained node again"),
        add_command(nodes, "remove", _remove, text, json=False),
    ):
        parser.add_argument("name", metavar="NAME")


def _node(settings: Settings, _arguments: Namespace) -> None:
    if os.geteuid() != 0:
        raise UsageError("a node needs root, to confine its VMs; run it with sudo")
    _run("node", "run_node", settings)


def _front(settings: Settings, _arguments: Namespace) -> None:
    _run("front", "run_front", settings)


def _join(settings: Settings, _arguments: Namespace) -> None:
    if os.geteuid() != 0:
        raise UsageError("joining reads the server's store, which needs root; run it with sudo")
    _run("join", "join", settings)


def _run(module: str, function: str, settings: Settings) -> None:
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise UsageError(
            f"a cluster needs {', '.join(missing)}; install this package with its extra [cluster]"
        )
    hangups.catch()  # Before the imports, which take a while.
    import engine

    os.umask(0o022)
    try:
        getattr(importlib.import_module(f"e2b_compat.cluster.{module}"), function)(settings)
    except engine.EngineError as error:
        raise UsageError(str(error)) from None


def _list(settings: Settings, arguments: Namespace) -> None:
    _show(arguments, Operator(settings).call("GET", "/nodes"))


def _cordon(settings: Settings, arguments: Namespace) -> None:
    _show(arguments, _wish(Operator(settings), arguments.name, "cordoned", ("cordoned",)))


def _uncordon(settings: Settings, arguments: Namespace) -> None:
    nodes = _wish(Operator(settings), arguments.name, "open", ("open",))
    _show(arguments, nodes)
    if any(each["state"] in _IN_SERVICE[1:] for each in nodes):
        print("Kubernetes keeps it closed; `kubectl uncordon` opens it.", file=sys.stderr)


def _drain(settings: Settings, arguments: Namespace) -> None:
    operator, said = Operator(settings), ""
    nodes = _wish(operator, arguments.name, "draining", ("draining", "drained"))
    while not arguments.no_wait and (
        left := [each for each in nodes if each["state"] not in ("drained", "gone")]
    ):
        if left[0]["state"] in ("open", "cordoned"):
            raise UsageError(f"the drain of {arguments.name!r} was called off")
        text = "{name} is {state}, with {sandboxes} sandboxes and {pending_uploads} uploads to go"
        if said != (said := text.format_map(left[0])):
            print(said, file=sys.stderr)
        time.sleep(_POLL_S)
        nodes = _again(operator, nodes)
    _show(arguments, nodes)


def _remove(settings: Settings, arguments: Namespace) -> None:
    Operator(settings).call("DELETE", f"/nodes/{segment(arguments.name)}")


def _wish(operator: Operator, name: str, wish: str, states: tuple[str, ...]) -> list[Any]:
    """Return the nodes of that name, once those that are in service have obeyed."""
    nodes: list[Any] = operator.call("PATCH", f"/nodes/{segment(name)}", {"wish": wish})
    deadline, waiting = time.monotonic() + _OBEYING_S, set(_IN_SERVICE) - set(states)
    while any(each["state"] in waiting for each in nodes) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        nodes = _again(operator, nodes)
    return nodes


def _again(operator: Operator, nodes: list[Any]) -> list[Any]:
    ids = {each["id"] for each in nodes}
    return [each for each in operator.call("GET", "/nodes") if each["id"] in ids]


def _show(arguments: Namespace, nodes: list[Any]) -> None:
    show(arguments, nodes, lambda each: {name: each[name] for name in _COLUMNS})
