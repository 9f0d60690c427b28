"""Commands for teams, keys and the disk."""

import json
import sys
from argparse import SUPPRESS, ArgumentTypeError, Namespace

from e2b_compat.cli.operator import Operator, minute, segment, show
from e2b_compat.cli.parsing import Commands, add_command, add_group
from e2b_compat.settings import Settings
from e2b_compat.tables import print_table

# These are parsed into `team_*` names, since `max_sandboxes` is also a setting of the server.
_LIMITS = {"max_sandboxes": "running at once", "max_disk_mib": "of saved state and written files"}


def add_commands(commands: Commands) -> None:
    teams = add_group(commands, "teams", "create and list teams, and set their limits")
    add_command(teams, "list", _list_teams, "list teams")
    for parser in (
        add_command(teams, "create", _create_team, "create a team"),
        add_command(teams, "set", _set_limits, "change a team's limits"),
    ):
        parser.add_argument("name", metavar="NAME")
        for name, text in _LIMITS.items():
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                dest=f"team_{name}",
                type=_limit,
                default=SUPPRESS,
                metavar="N|none",
                help=text,
            )
    keys = add_group(commands, "keys", "create, list and revoke API keys")
    add_command(keys, "list", _list_keys, "list keys, which cannot be shown again")
    create = add_command(keys, "create", _create_key, "print a new key")
    create.add_argument("--team", default="default")
    create.add_argument("--label", default="", help="to know it by")
    add_command(keys, "revoke", _revoke_key, "end a key", json=False).add_argument(
        "id", metavar="ID"
    )
    add_command(keys, "metrics", _metrics_key, "print the token that opens /metrics", json=False)
    add_command(commands, "disk", _disk, "show each team's use of the disk")
    prune = add_command(commands, "prune", _prune, "empty the cache of template builds")
    text = "also delete every sandbox that has been paused this long"
    prune.add_argument("--paused-days", type=float, metavar="DAYS", help=text)


def _limit(text: str) -> int | None:
    if text != "none" and not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError("it must be a whole number, or none")
    return None if text == "none" else int(text)


def _limits(arguments: Namespace) -> dict[str, object]:
    given = vars(arguments)
    return {name: given[f"team_{name}"] for name in _LIMITS if f"team_{name}" in given}


def _list_teams(settings: Settings, arguments: Namespace) -> None:
    show(arguments, Operator(settings).call("GET", "/teams"))


def _create_team(settings: Settings, arguments: Namespace) -> None:
    body = {"name": arguments.name, **_limits(arguments)}
    show(arguments, [Operator(settings).call("POST", "/teams", body)])


def _set_limits(settings: Settings, arguments: Namespace) -> None:
    path = f"/teams/{segment(arguments.name)}"
    show(arguments, [Operator(settings).call("PATCH", path, _limits(arguments))])


def _list_keys(settings: Settings, arguments: Namespace) -> None:
    keys = Operator(settings).call("GET", "/keys")
    show(arguments, keys, lambda each: each | {"created": minute(each["created"])})


def _create_key(settings: Settings, arguments: Namespace) -> None:
    body = {"team": arguments.team, "label": arguments.label}
    made = Operator(settings).call("POST", "/keys", body)
    print(json.dumps(made) if arguments.json else made["key"])
    if not arguments.json:
        print(f"Its id is {made['id']}. It cannot be shown again.", file=sys.stderr)


def _revoke_key(settings: Settings, arguments: Namespace) -> None:
    Operator(settings).call("DELETE", f"/keys/{segment(arguments.id)}")


def _metrics_key(settings: Settings, _arguments: Namespace) -> None:
    print(Operator(settings).call("GET", "/metrics-key")["key"])


def _disk(settings: Settings, arguments: Namespace) -> None:
    use = Operator(settings).call("GET", "/disk")
    if arguments.json:
        print(json.dumps(use))
        return
    print_table(use["teams"])
    print(f"{use['free_mib']} MiB are free")


def _prune(settings: Settings, arguments: Namespace) -> None:
    gone = Operator(settings).call("POST", "/prune", {"paused_days": arguments.paused_days})
    cache_mib, sandboxes = gone["build_cache_mib"], len(gone["sandboxes"])
    summary = f"Deleted {cache_mib} MiB of build cache, and {sandboxes} paused sandboxes"
    print(json.dumps(gone) if arguments.json else summary)
