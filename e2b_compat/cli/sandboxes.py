"""Commands for sandboxes, templates and snapshots."""

import json
from argparse import Namespace
from typing import Any

from e2b_compat.cli import inspecting
from e2b_compat.cli.operator import Operator, minute, segment, show
from e2b_compat.cli.parsing import Commands, add_command, add_group
from e2b_compat.settings import Settings


def add_commands(commands: Commands) -> None:
    group = add_group(commands, "sandboxes", "list, inspect, kill, or open a shell in one")
    for parser in (
        inspecting.add_list(group),
        add_command(commands, "templates", _templates, "list templates"),
        add_command(commands, "snapshots", _snapshots, "list snapshots"),
        add_command(commands, "gaps", _gaps, "list what clients asked for and the server lacks"),
    ):
        parser.add_argument("--team", help="only this team's")
    shell = add_command(group, "shell", _shell, "open a terminal in a sandbox", json=False)
    shell.add_argument("--user", help="if not the template's default")
    for parser in (
        shell,
        add_command(
            group, "inspect", inspecting.inspect, "describe a sandbox and what happened to it"
        ),
        add_command(commands, "egress", _egress, "show what a sandbox was allowed and refused"),
    ):
        parser.add_argument("sandbox_id", metavar="SANDBOX_ID")
    kill = add_command(group, "kill", _kill, "end sandboxes, and delete their files")
    kill.add_argument("sandbox_ids", nargs="+", metavar="SANDBOX_ID")
    publish = add_command(commands, "publish", _publish, "share a template with every team")
    publish.add_argument("template", metavar="TEMPLATE")
    publish.add_argument("name", metavar="NAME", nargs="?", help="if not the template's own")
    publish.add_argument("--team", default="default", help="whose template it is")
    unpublish = add_command(commands, "unpublish", _unpublish, "stop sharing one", json=False)
    unpublish.add_argument("name", metavar="NAME")


def _kill(settings: Settings, arguments: Namespace) -> None:
    operator = Operator(settings)
    found = [operator.sandbox(each) for each in dict.fromkeys(arguments.sandbox_ids)]
    for path, key, _ in found:  # All are looked up first, so one wrong id kills none.
        operator.client.call("DELETE", path, key)
    show(arguments, [{"killed": description["sandboxID"]} for _, _, description in found])


def _shell(settings: Settings, arguments: Namespace) -> int:
    from e2b_compat.cli.shell import open_shell

    _, key, description = Operator(settings).sandbox(arguments.sandbox_id)
    return open_shell(settings, key, description["sandboxID"], arguments.user)


def _egress(settings: Settings, arguments: Namespace) -> None:
    operator = Operator(settings)
    path, key, _ = operator.sandbox(arguments.sandbox_id, "/history")
    decisions = operator.client.get(f"{path}/egress", key)
    if arguments.json:
        print(json.dumps(decisions))
        return
    for each in decisions:
        port = f":{each['port']}" if each["port"] else ""
        target = (each["name"] or each["address"] or "-") + port
        verdict = "allow" if each["allowed"] else "DENY"
        line = f"{each['timestamp'][:19]}Z {verdict:5} {each['kind']:10} {target} {each['reason']}"
        print(line, ascii(each["detail"])[1:-1])


def _templates(settings: Settings, arguments: Namespace) -> None:
    def row(each: dict[str, Any]) -> dict[str, object]:
        return {
            "name": ", ".join(each["aliases"]),
            "id": each["templateID"],
            "team": each["team"] or ("(built in)" if each["isDefault"] else "(shared)"),
            "status": each["buildStatus"],
            "cpus": each["cpuCount"],
            "mib": each["memoryMB"],
            "updated": minute(each["updatedAt"]),
        }

    operator = Operator(settings)
    public = operator.client.get("/default-templates", operator.client.key_for("default"))
    built_in = [{"team": None, **each} for each in public]
    show(arguments, [*built_in, *operator.listed("/v2/templates", arguments.team)], row)


def _publish(settings: Settings, arguments: Namespace) -> None:
    path = f"/shared-templates/{segment(arguments.name or arguments.template)}"
    body = {"team": arguments.team, "template": arguments.template}
    published = Operator(settings).call("PUT", path, body)
    show(arguments, [published], lambda each: each | {"tags": ", ".join(each["tags"])})


def _unpublish(settings: Settings, arguments: Namespace) -> None:
    Operator(settings).call("DELETE", f"/shared-templates/{segment(arguments.name)}")


def _snapshots(settings: Settings, arguments: Namespace) -> None:
    snapshots = list(Operator(settings).listed("/snapshots", arguments.team))
    show(arguments, snapshots, lambda each: {"id": each["snapshotID"], "team": each["team"]})


def _gaps(settings: Settings, arguments: Namespace) -> None:
    show(arguments, list(Operator(settings).listed("/gaps", arguments.team)))
