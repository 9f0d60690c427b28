"""The commands `sandboxes list` and `sandboxes inspect`."""

import collections
import contextlib
import heapq
import itertools
import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from e2b_compat.cli.operator import Operator, minute, segment, show
from e2b_compat.cli.parsing import Commands, add_command
from e2b_compat.settings import Settings, UsageError
from e2b_compat.tables import print_table

_Item = dict[str, Any]
_METADATA_CHARS = 60
_ENDED = 1000
_IDS_IN_A_REQUEST = 100


def add_list(group: Commands) -> ArgumentParser:
    parser = add_command(group, "list", _list, "list running and paused sandboxes")
    parser.add_argument("--ended", action="store_true", help="list those that have ended instead")
    text = f"with --ended, how many of the latest to list (default: {_ENDED})"
    parser.add_argument("--limit", type=_count, default=_ENDED, metavar="N", help=text)
    parser.add_argument(
        "--metadata",
        action="append",
        type=_pair,
        default=[],
        metavar="KEY=VALUE",
        help="only those with this metadata; can be repeated",
    )
    return parser


def inspect(settings: Settings, arguments: Namespace) -> None:
    operator = Operator(settings)
    path, key, found = operator.sandbox(arguments.sandbox_id, "/history")
    if found["state"] != "ended":
        with contextlib.suppress(UsageError):  # It may have ended just now.
            found = {"team": found["team"], **operator.client.get(path, key), **found}
            del found["envdAccessToken"]  # People paste this output, so leave the token out.
    if arguments.json:
        print(json.dumps(found))
        return
    sections = {"events": _timed_row, "processes": _process_row, "warnings": _timed_row}
    print_table(
        [
            {"field": name, "value": json.dumps(value) if isinstance(value, dict) else value}
            for name, value in found.items()
            if name not in sections
        ]
    )
    for name, row in sections.items():
        if found[name]:
            print(f"\n{name.capitalize()}")
            print_table(list(map(row, found[name])))


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 10**9):
        raise ArgumentTypeError("it must be a whole number, 1 or more")
    return int(text)


def _pair(text: str) -> str:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError("it must be KEY=VALUE")
    return f"{segment(key)}={segment(value)}"


def _list(settings: Settings, arguments: Namespace) -> None:
    operator, filters = Operator(settings), {"metadata": segment("&".join(arguments.metadata))}
    if arguments.ended:
        _list_ended(operator, arguments, filters)
        return
    found = list(operator.listed("/v2/sandboxes", arguments.team, filters))
    _add_use(operator, found)
    show(arguments, found, _row)


def _list_ended(operator: Operator, arguments: Namespace, filters: dict[str, str]) -> None:
    teams = operator.teams(arguments.team)
    lists = (operator.listed("/ended-sandboxes", team, filters) for team in teams)
    found = heapq.merge(*lists, key=lambda each: each["endedAt"], reverse=True)
    show(arguments, list(itertools.islice(found, arguments.limit)), _ended_row)
    if next(found, None):
        print(f"These are the latest {arguments.limit}; --limit shows more.", file=sys.stderr)


def _add_use(operator: Operator, sandboxes: list[_Item]) -> None:
    """Add the latest readings to the running sandboxes that have any."""
    running = collections.defaultdict[str, dict[str, _Item]](dict)
    for each in sandboxes:
        each.update(cpuUsedPct=None, memUsed=None)
        if each["state"] == "running":
            running[each["team"]][each["sandboxID"]] = each
    for team, by_id in running.items():
        ids = list(by_id)
        for start in range(0, len(ids), _IDS_IN_A_REQUEST):
            path = (
                f"/sandboxes/metrics?sandbox_ids={','.join(ids[start : start + _IDS_IN_A_REQUEST])}"
            )
            for name, use in operator.client.get(path, operator.client.key_for(team))[
                "sandboxes"
            ].items():
                by_id[name].update(cpuUsedPct=use["cpuUsedPct"], memUsed=use["memUsed"])


def _names(sandbox: _Item) -> _Item:
    template = sandbox.get("alias", sandbox["templateID"])
    return {"id": sandbox["sandboxID"], "team": sandbox["team"], "template": template}


def _row(each: _Item) -> _Item:
    measured = each["memUsed"] is not None
    return _names(each) | {
        "state": next((name for name in ("damaged", "stalled") if name in each), each["state"]),
        "cpus": each["cpuCount"],
        "mib": each["memoryMB"],
        "started": minute(each["startedAt"]),
        "ends": minute(each["endAt" if each["state"] == "running" else "expiresAt"]),
        "cpu_used": f"{each['cpuUsedPct']:.0f}%" if measured else None,
        "mib_used": each["memUsed"] // 2**20 if measured else None,
        "metadata": _metadata(each),
    }


def _ended_row(each: _Item) -> _Item:
    return _names(each) | {
        "reason": each["endReason"],
        "key": each["createdBy"],
        "created": minute(each["createdAt"]),
        "ended": minute(each["endedAt"]),
        "metadata": _metadata(each),
    }


def _metadata(sandbox: _Item) -> str | None:
    text = ",".join(f"{key}={value}" for key, value in sandbox["metadata"].items())
    return (text if len(text) <= _METADATA_CHARS else f"{text[: _METADATA_CHARS - 3]}...") or None


def _timed_row(each: _Item) -> _Item:
    return each | {"timestamp": _second(each["timestamp"])}


def _process_row(each: _Item) -> _Item:
    outcomes = {
        "out of memory": each["outOfMemory"],
        "timed out": each["timedOut"],
        f"signal {each['signal']}": each["signal"],
        f"exit {each['exitCode']}": each["endedAt"],
    }
    return {
        "pid": each["pid"],
        "user": each["user"],
        "started": _second(each["startedAt"]),
        "ended": _second(each["endedAt"]),
        "outcome": next((name for name, applies in outcomes.items() if applies), None),
        "command": each["command"],
    }


def _second(moment: str | None) -> str | None:
    return moment and f"{moment[:10]} {moment[11:19]}Z"
