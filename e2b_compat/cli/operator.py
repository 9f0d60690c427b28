"""The command line's client of the local server, which can act for any team."""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from e2b_compat.client_file import ClientFile
from e2b_compat.settings import Settings, UsageError
from e2b_compat.tables import print_table


class Operator:
    def __init__(self, settings: Settings) -> None:
        self.client = ClientFile.require(settings.data_path)

    def call(self, method: str, path: str, body: object = None) -> Any:
        return self.client.call(method, f"/operator{path}", self.client.operator_key, body)[0]

    def teams(self, only: str | None = None) -> list[str]:
        names = [each["name"] for each in self.call("GET", "/teams")]
        if only and only not in names:
            raise UsageError(f"there is no team {only!r}; there are {', '.join(names)}")
        return [only] if only else names

    def listed(
        self, path: str, only: str | None, filters: Mapping[str, str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield every item that `path` lists for each team, with the team's name added."""
        for team in self.teams(only):
            key, query = self.client.key_for(team), dict(filters or {})
            while True:
                items, token = self.client.call("GET", f"{path}?{urlencode(query)}", key)
                yield from ({"team": team, **item} for item in items)
                if not token:
                    break
                query["nextToken"] = token

    def sandbox(self, sandbox_id: str, route: str = "") -> tuple[str, str, dict[str, Any]]:
        """Find a sandbox in any team. Return its API path, its team's key and its description.

        The description comes from `route` below that path.
        """
        path, problem = f"/sandboxes/{segment(sandbox_id)}", ""
        for team in self.teams():
            key = self.client.key_for(team)
            try:
                return path, key, {"team": team, **self.client.get(path + route, key)}
            except UsageError as error:
                # Keep the longest error: only the sandbox's own team is told why it was lost.
                problem = max(problem, str(error), key=len)
        raise UsageError(problem)


def segment(text: str) -> str:
    return quote(text, safe="", errors="replace")


def show(
    arguments: argparse.Namespace,
    items: list[dict[str, Any]],
    row: Callable[[dict[str, Any]], Mapping[str, object]] = dict,
) -> None:
    if arguments.json:
        print(json.dumps(items))
    else:
        print_table(list(map(row, items)))


def minute(moment: str | None) -> str | None:
    return moment and f"{moment[:10]} {moment[11:16]}Z"
