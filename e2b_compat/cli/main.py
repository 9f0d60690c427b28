"""Parses the command line. Each command imports what it needs, so `env` and `run` start quickly."""

import argparse
import importlib.metadata
import json
import logging
import os
import shlex
import sys

from e2b_compat.cli.run import ALREADY_SERVING, run_command
from e2b_compat.client_file import ClientFile
from e2b_compat.settings import Settings, UsageError, add_flags, load_settings


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s e2b-compat: %(message)s", datefmt="%X"
    )
    try:
        sys.exit(arguments.action(load_settings(vars(arguments)), arguments))
    except (UsageError, OSError) as error:
        sys.exit(f"e2b-compat: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    description = "A self-hosted microVM sandbox server that the unmodified E2B SDK runs against."
    parser = argparse.ArgumentParser(prog="e2b-compat", description=description)
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("e2b-compat")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for name, action, text in (
        ("serve", _serve, "run the server, as root"),
        ("env", _env, "print the variables that a client needs"),
        ("run", _run, "run a program with those variables, starting a server for it if none runs"),
        ("doctor", _doctor, "check this host, and say how to fix what is missing"),
    ):
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(action=action)
        add_flags(parsers[name])
    parsers["env"].add_argument("--json", action="store_true", help="as one JSON object")
    parsers["run"].add_argument("command", nargs="+", metavar="CMD", help="put -- before it")
    return parser


def _serve(settings: Settings, _arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError("the server needs root, to confine its VMs; run it with sudo")
    import engine
    from e2b_compat.server import serve

    os.umask(0o022)
    try:
        serve(settings)
    except engine.EngineError as error:
        print(f"e2b-compat: {error}", file=sys.stderr)
        return ALREADY_SERVING if isinstance(error, engine.DirectoryInUse) else 1
    return 0


def _env(settings: Settings, arguments: argparse.Namespace) -> int:
    client = ClientFile.read(settings.data_path)
    if client is None:
        raise UsageError(
            f"no server has started in {settings.data_path}; run: sudo e2b-compat serve"
        )
    variables = client.variables(settings.data_path)
    exports = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json.dumps(variables) if arguments.json else "\n".join(exports))
    return 0


def _run(settings: Settings, arguments: argparse.Namespace) -> int:
    return run_command(settings, arguments.command)


def _doctor(settings: Settings, _arguments: argparse.Namespace) -> int:
    from e2b_compat.cli.doctor import report

    return report(settings)
