"""Commands for teams, keys, usage and the disk."""

import json
import re
import sys
import time
from argparse import SUPPRESS, ArgumentTypeError, Namespace
from urllib.parse import urlencode

from e2b_compat.cli.operator import Operator, minute, segment, show
from e2b_compat.cli.parsing import Commands, add_command, add_group
from e2b_compat.settings import Settings, UsageError
from e2b_compat.tables import USAGE_COLUMNS, print_csv, print_table
from e2b_compat.timestamps import timestamp

# These are parsed into `team_*` names, since `max_sandboxes` is also a setting of the server.
_LIMITS = {
    "max_sandboxes": "running at once",
    "max_disk_mib": "of saved state and written files",
    "max_memory_mib": "of its running sandboxes together",
    "max_vcpus": "of its running sandboxes together",
    "max_timeout_s": "the longest timeout that it may set",
}
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_commands(commands: Commands) -> None:
    teams = add_group(commands, "teams", "create, list, limit, suspend and delete teams")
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
    text = "delete a team with its keys, webhooks and history"
    delete = add_command(teams, "delete", _delete_team, text, json=False)
    text = "also delete its sandboxes, templates, snapshots and secrets"
    delete.add_argument("--force", action="store_true", help=text)
    for parser in (
        delete,
        add_command(teams, "suspend", _suspend, "refuse a team's keys, and pause its sandboxes"),
        add_command(teams, "unsuspend", _unsuspend, "accept its keys again"),
    ):
        parser.add_argument("name", metavar="NAME")
    keys = add_group(commands, "keys", "create, list and revoke API keys")
    listing = add_command(keys, "list", _list_keys, "list keys, which cannot be shown again")
    listing.add_argument("--team", help="only this team's")
    create = add_command(keys, "create", _create_key, "print a new key")
    create.add_argument("--team", default="default")
    create.add_argument("--label", default="", help="to know it by")
    text = "a span such as 12h or 90d, or a date or time such as 2030-01-31, in UTC"
    create.add_argument("--expires", type=_expiry, metavar="WHEN", help=text)
    add_command(keys, "revoke", _revoke_key, "end a key", json=False).add_argument(
        "id", metavar="ID"
    )
    add_command(keys, "metrics", _metrics_key, "print the token that opens /metrics", json=False)
    usage = add_command(commands, "usage", _usage, "show sandbox, vCPU and memory hours by team")
    usage.add_argument("--csv", action="store_true", help="print CSV, for spreadsheets")
    usage.add_argument("--team", help="only this team's")
    usage.add_argument("--by", choices=("hour", "day", "month", "all"), default="month")
    usage.add_argument("--since", metavar="WHEN", help="a date or an hour, in UTC")
    usage.add_argument("--until", metavar="WHEN", help="the first date or hour to leave out")
    add_command(commands, "disk", _disk, "show each team's use of the disk")
    prune = add_command(commands, "prune", _prune, "empty the cache of template builds")
    text = "also delete every sandbox that has been paused this long"
    prune.add_argument("--paused-days", type=float, metavar="DAYS", help=text)


def _limit(text: str) -> int | None:
    if text != "none" and not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError("it must be a whole number, or none")
    return None if text == "none" else int(text)


def _expiry(text: str) -> str:
    span = re.fullmatch("([0-9]{1,6})([smhd])", text)
    return timestamp(time.time() + int(span[1]) * _UNITS_S[span[2]]) if span else text


def _limits(arguments: Namespace) -> dict[str, object]:
    given = vars(arguments)
    return {name: given[f"team_{name}"] for name in _LIMITS if f"team_{name}" in given}


def _list_teams(settings: Settings, arguments: Namespace) -> None:
    show(arguments, Operator(settings).call("GET", "/teams"))


def _create_team(settings: Settings, arguments: Namespace) -> None:
    body = {"name": arguments.name, **_limits(arguments)}
    show(arguments, [Operator(settings).call("POST", "/teams", body)])


def _set_limits(settings: Settings, arguments: Namespace) -> None:
    _change_team(settings, arguments, _limits(arguments))


def _suspend(settings: Settings, arguments: Namespace) -> None:
    _change_team(settings, arguments, {"suspended": True})


def _unsuspend(settings: Settings, arguments: Namespace) -> None:
    _change_team(settings, arguments, {"suspended": False})


def _change_team(settings: Settings, arguments: Namespace, changes: dict[str, object]) -> None:
    show(
        arguments, [Operator(settings).call("PATCH", f"/teams/{segment(arguments.name)}", changes)]
    )


def _delete_team(settings: Settings, arguments: Namespace) -> None:
    Operator(settings).call("DELETE", f"/teams/{segment(arguments.name)}?force={arguments.force}")


def _list_keys(settings: Settings, arguments: Namespace) -> None:
    operator, times = Operator(settings), ("created", "expires", "last_used")
    teams = operator.teams(arguments.team)
    keys = [each for each in operator.call("GET", "/keys") if each["team"] in teams]
    show(arguments, keys, lambda each: each | {name: minute(each[name]) for name in times})


def _create_key(settings: Settings, arguments: Namespace) -> None:
    body = {"team": arguments.team, "label": arguments.label, "expires": arguments.expires}
    made = Operator(settings).call("POST", "/keys", body)
    print(json.dumps(made) if arguments.json else made["key"])
    if not arguments.json:
        print(f"Its id is {made['id']}. It cannot be shown again.", file=sys.stderr)


def _revoke_key(settings: Settings, arguments: Namespace) -> None:
    Operator(settings).call("DELETE", f"/keys/{segment(arguments.id)}")


def _metrics_key(settings: Settings, _arguments: Namespace) -> None:
    print(Operator(settings).call("GET", "/metrics-key")["key"])


def _usage(settings: Settings, arguments: Namespace) -> None:
    if arguments.csv and arguments.json:
        raise UsageError("choose either --csv or --json")
    given = {name: getattr(arguments, name) for name in ("by", "since", "until")}
    query = urlencode({name: text for name, text in given.items() if text}, errors="replace")
    operator = Operator(settings)
    rows = operator.call("GET", f"/usage?{query}")
    rows = [each for each in rows if arguments.team in (None, each["team"])]
    if not rows:  # A deleted team keeps its usage, so only now can the name be a mistake.
        operator.teams(arguments.team)
    if arguments.csv:
        print_csv(USAGE_COLUMNS, rows)
    else:
        hours = USAGE_COLUMNS[2:]
        show(arguments, rows, lambda each: each | {name: f"{each[name]:.3f}" for name in hours})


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
