"""Parses the command line. Each command imports what it needs, so `env` and `run` start quickly."""

import argparse
import importlib.metadata
import json
import logging
import os
import shlex
import sys
import urllib.parse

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
        ("egress", _egress, "show what a sandbox was allowed and refused on the network"),
        ("bench", _bench, "measure a server of its own against the bare VMM, as root"),
        ("doctor", _doctor, "check this host, and say how to fix what is missing"),
    ):
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(action=action)
        add_flags(parsers[name])
    parsers["env"].add_argument("--json", action="store_true", help="as one JSON object")
    parsers["egress"].add_argument("sandbox_id", metavar="SANDBOX_ID")
    parsers["egress"].add_argument("--json", action="store_true", help="as a JSON list")
    parsers["bench"].add_argument("--json", action="store_true", help="as one JSON object")
    parsers["bench"].add_argument("--only", default="", metavar="KEY,...", help="only these rows")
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
    client = ClientFile.require(settings.data_path)
    variables = client.variables(settings.data_path)
    exports = (f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json.dumps(variables) if arguments.json else "\n".join(exports))
    return 0


def _run(settings: Settings, arguments: argparse.Namespace) -> int:
    return run_command(settings, arguments.command)


def _egress(settings: Settings, arguments: argparse.Namespace) -> int:
    path = f"/sandboxes/{urllib.parse.quote(arguments.sandbox_id, safe='')}/egress"
    decisions = ClientFile.require(settings.data_path).get(path)
    if arguments.json:
        print(json.dumps(decisions))
        return 0
    for each in decisions:
        target = (each["name"] or each["address"] or "-") + (
            f":{each['port']}" if each["port"] else ""
        )
        verdict = "allow" if each["allowed"] else "DENY"
        line = f"{each['timestamp'][:19]}Z {verdict:5} {each['kind']:10} {target} {each['reason']}"
        print(line, ascii(each["detail"])[1:-1])
    return 0


def _bench(settings: Settings, arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError("the benchmark starts VMs, which needs root; run it with sudo")
    from e2b_compat.bench.main import bench

    bench(settings, arguments.only.replace(",", " ").split(), as_json=arguments.json)
    return 0


def _doctor(settings: Settings, _arguments: argparse.Namespace) -> int:
    from e2b_compat.cli.doctor import report

    return report(settings)
