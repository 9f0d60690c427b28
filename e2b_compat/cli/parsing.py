"""Declaring commands."""

import argparse
from collections.abc import Callable
from typing import TypeAlias

from e2b_compat.settings import Settings, add_flags

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Action = Callable[[Settings, argparse.Namespace], int | None]


def add_command(
    commands: Commands,
    name: str,
    action: Action,
    text: str,
    *,
    settings: bool = False,
    json: bool = True,
) -> argparse.ArgumentParser:
    """Add a subcommand that runs `action`.

    Without `settings`, the only settings that it takes as flags are those that find the server.
    """
    parser = commands.add_parser(name, help=text, description=text)
    parser.set_defaults(action=action)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add_flags(parser, *(() if settings else ["data_dir"]))
    return parser


def add_group(commands: Commands, name: str, text: str) -> Commands:
    parser = commands.add_parser(name, help=text, description=text)
    return parser.add_subparsers(required=True, metavar="COMMAND")
