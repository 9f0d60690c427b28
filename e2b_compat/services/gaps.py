"""Counts what clients ask for and this server lacks, to show what a migration has yet to solve."""

import collections
import logging
from collections.abc import Mapping
from typing import Literal, NamedTuple

_MAX_PER_TEAM = 1000
_log = logging.getLogger(__name__)
Kind = Literal["missing template", "refused feature", "unknown field", "unknown route"]


class Gap(NamedTuple):
    kind: Kind
    what: str
    client: str


class Gaps:
    def __init__(self) -> None:
        self.by_team = collections.defaultdict[str, collections.Counter[Gap]](collections.Counter)

    def note(self, team: str, kind: Kind, what: str, headers: Mapping[str, str]) -> None:
        counts, gap = self.by_team[team], Gap(kind, what[:200], _client(headers)[:100])
        if gap not in counts and len(counts) >= _MAX_PER_TEAM:
            gap = Gap(kind, "(others)", "(any)")
        if gap not in counts:
            _log.warning("A client, %r, met the %s %r", gap.client, kind, gap.what)
        counts[gap] += 1


def _client(headers: Mapping[str, str]) -> str:
    """Return the client's name and version. Old SDKs give them only in headers of their own."""
    agent = headers.get("user-agent", "unknown")
    if "package_version" in headers and "e2b" not in agent:
        return f"e2b-{headers.get('lang', 'unknown')}-sdk/{headers['package_version']}"
    return agent
