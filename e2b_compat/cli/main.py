"""Parses the command line. Each command imports what it needs, so `env` and `run` start quickly."""

import argparse
import importlib.metadata
import json
import os
import shlex
import sys
from pathlib import Path

from e2b_compat.cli import cluster, sandboxes, upkeep
from e2b_compat.cli.operator import Operator
from e2b_compat.cli.parsing import add_command
from e2b_compat.cli.run import ALREADY_SERVING, run_command
from e2b_compat.client_file import ClientFile
from e2b_compat.server import hangups, logs
from e2b_compat.settings import Settings, UsageError, load_settings


def main() -> None:
    arguments = _parser().parse_args()
    logs.use_text()
    try:
        sys.exit(arguments.action(load_settings(vars(arguments)), arguments))
    except BrokenPipeError:  # As under `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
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
    add_command(commands, "serve", _serve, "run the server, as root", settings=True, json=False)
    add_command(commands, "env", _env, "print the variables that a client needs", settings=True)
    add_command(commands, "console", _console, "print a link that signs the operator in, once")
    text = "run a program with those variables, starting a server for it if none runs"
    run = add_command(commands, "run", _run, text, settings=True, json=False)
    run.add_argument("command", nargs="+", metavar="CMD", help="put -- before it")
    text = "check this host, and say how to fix what is missing"
    add_command(commands, "doctor", _doctor, text, settings=True, json=False)
    check = add_command(commands, "check", _check, "try each feature on the server of E2B_DOMAIN")
    check.add_argument("--compare", nargs=2, type=Path, metavar="FILE", help="two JSON reports")
    text = "measure a server of its own against the bare VMM, as root"
    bench = add_command(commands, "bench", _bench, text, settings=True)
    text = "try to get past the network policy from a guest, on a server of its own, as root"
    redteam = add_command(commands, "redteam", _redteam, text, settings=True)
    for each in (check, bench, redteam):
        each.add_argument("--only", type=_names, default=[], metavar="NAME,...", help="just these")
    sandboxes.add_commands(commands)
    upkeep.add_commands(commands)
    cluster.add_commands(commands)
    return parser


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _serve(settings: Settings, _arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError("the server needs root, to confine its VMs; run it with sudo")
    if settings.database:
        raise UsageError(
            "with a cluster's database set, run `e2b-compat node` or `e2b-compat front`"
        )
    hangups.catch()  # Before the imports, which take a while.
    import engine
    from e2b_compat.server.main import serve

    os.umask(0o022)
    try:
        serve(settings)
    except engine.EngineError as error:
        print(f"e2b-compat: {error}", file=sys.stderr)
        return ALREADY_SERVING if isinstance(error, engine.DirectoryInUse) else 1
    return 0


def _env(settings: Settings, arguments: argparse.Namespace) -> int:
    client = ClientFile.require(settings.data_path)
    variables = client.variables(settings.data_path)
    exports = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json.dumps(variables) if arguments.json else "\n".join(exports))
    return 0


def _console(settings: Settings, arguments: argparse.Namespace) -> None:
    link = Operator(settings).call("POST", "/console-links")
    print(json.dumps(link) if arguments.json else link["url"])


def _run(settings: Settings, arguments: argparse.Namespace) -> int:
    return run_command(settings, arguments.command)


def _check(_settings: Settings, arguments: argparse.Namespace) -> int:
    from e2b_compat.check.report import check, compare

    if arguments.compare:
        return compare(*arguments.compare, as_json=arguments.json)
    return check(arguments.only, as_json=arguments.json)


def _bench(settings: Settings, arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError("the benchmark starts VMs, which needs root; run it with sudo")
    from e2b_compat.bench.main import bench

    bench(settings, arguments.only, as_json=arguments.json)
    return 0


def _redteam(settings: Settings, arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError("the red team starts VMs, which needs root; run it with sudo")
    from e2b_compat.redteam.main import redteam

    return redteam(settings, arguments.only, as_json=arguments.json)


def _doctor(settings: Settings, _arguments: argparse.Namespace) -> int:
    from e2b_compat.cli.doctor import report

    return report(settings)
