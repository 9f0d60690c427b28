"""One list of the live and the ended sandboxes, over every team in view.

A live sandbox takes its place by its start, and an ended one by its end.
"""

import collections
import contextlib
import re
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from starlette.responses import Response

from e2b_compat.console import sandbox
from e2b_compat.console.overviews import teams_in_view
from e2b_compat.control.call import Call
from e2b_compat.control.history import summary_view
from e2b_compat.control.paging import MAX_PAGE, Place, cursor, encode_cursor
from e2b_compat.control.telemetry import metric_view
from e2b_compat.control.views import status_view
from e2b_compat.http.bodies import JsonResponse
from e2b_compat.http.errors import ApiError
from e2b_compat.http.requests import choice_parameter
from engine import NotFound, SandboxQuery

PAGE = 50
MOST_READ = 2000  # For one reply. Words have no index, so a search for one goes on in the next.
MAX_SEARCH_CHARS = 1000
_STATES = {
    "live": {"running", "paused"},
    "running": {"running"},
    "paused": {"paused"},
    "ended": {"ended"},
    "all": {"running", "paused", "ended"},
}
_ID = re.compile("i[a-z2-7]{20}")
View = dict[str, Any]


class Search(NamedTuple):
    metadata: dict[str, str]
    words: list[str]  # Each must be part of the id, the template's name or the metadata.

    @classmethod
    def parse(cls, text: str) -> "Search":
        """Split at spaces outside double quotes. A term with `=` is a pair of metadata."""
        if len(text) > MAX_SEARCH_CHARS:
            raise ApiError(400, f"a search may have {MAX_SEARCH_CHARS} characters")
        # A quote that is still open, as it is while someone types, runs to the end.
        lexer = shlex.shlex(text + '"' * (text.count('"') % 2), posix=True)
        lexer.quotes, lexer.escape, lexer.commenters, lexer.whitespace_split = '"', "", "", True
        terms = [each.partition("=") for each in lexer]
        return cls(
            {key: value for key, equals, value in terms if equals},
            [word.casefold() for word, equals, _ in terms if word and not equals],
        )

    def matches(self, view: View) -> bool:
        metadata = view["metadata"]
        texts = (view["sandboxID"], view.get("alias", ""), *metadata, *metadata.values())
        whole = "\0".join(texts).casefold() if self.words else ""
        has_pairs = self.metadata.items() <= metadata.items()
        return has_pairs and all(word in whole for word in self.words)


class _Row(NamedTuple):
    place: Place
    view: View


_Fetch = Callable[[Place | None, int], Awaitable[list[_Row]]]


async def list_sandboxes(call: Call) -> Response:
    states = _STATES[choice_parameter(call.request, "state", *_STATES)]
    search, teams = Search.parse(call.request.query_params.get("q", "")), teams_in_view(call)
    following, read = None, 0
    if views := await _by_id(call, search):
        views = [each for each in views if each["state"] in states and search.matches(each)]
    else:
        sources = [each for team in teams for each in _sources(call, team, states, search)]
        last: Place = (0, "")
        async with contextlib.aclosing(_merged(sources, cursor(call.request))) as rows:
            async for place, view in rows:
                if len(views) == PAGE or read == MOST_READ:
                    following = encode_cursor(last)
                    break
                last, read = place, read + 1
                if search.matches(view):
                    views.append(view)
    await _add_use(call, views)
    census = (await call.engine.census(teams)).values()
    return JsonResponse(
        {
            "sandboxes": views,
            "next": following,
            "read": read,
            "running": sum(each.running for each in census),
            "paused": sum(each.paused for each in census),
        }
    )


async def _by_id(call: Call, search: Search) -> list[View]:
    with contextlib.suppress(NotFound, StopIteration):
        sandbox_id = next(filter(_ID.fullmatch, search.words))
        return [await sandbox.view(call, *await sandbox.find(call, sandbox_id))]
    return []


def _sources(call: Call, team: str, states: set[str], search: Search) -> list[_Fetch]:
    async def live(after: Place | None, limit: int) -> list[_Row]:
        paused = None if {"running", "paused"} <= states else "paused" in states
        found = await call.engine.page(team, SandboxQuery(paused, search.metadata), after, limit)
        return [
            _Row((each.record.started_at, each.record.id), status_view(each) | {"team": team})
            for each in found
        ]

    async def ended(after: Place | None, limit: int) -> list[_Row]:
        return [
            _Row((each.latest.time, each.sandbox.id), summary_view(each) | {"team": team})
            for each in await call.engine.ended(team, search.metadata, after, limit)
        ]

    wanted: dict[_Fetch, set[str]] = {live: states - {"ended"}, ended: states & {"ended"}}
    return [source for source, some in wanted.items() if some]


async def _merged(sources: list[_Fetch], after: Place | None) -> AsyncGenerator[_Row]:
    """Yield the rows of all sources, newest first. Each is asked for little more than is used."""
    walks = [_walk(each, after, PAGE // len(sources) + 2) for each in sources]
    heads = {walk: row for walk in walks if (row := await anext(walk, None))}
    while heads:
        walk = max(heads, key=lambda each: heads[each].place)
        yield heads.pop(walk)
        if row := await anext(walk, None):
            heads[walk] = row


async def _walk(fetch: _Fetch, after: Place | None, limit: int) -> AsyncIterator[_Row]:
    while True:
        rows = await fetch(after, limit)
        for row in rows:
            yield row
        if len(rows) < limit:
            return
        after, limit = rows[-1].place, min(2 * limit, MAX_PAGE)


async def _add_use(call: Call, views: list[View]) -> None:
    running = collections.defaultdict[str, dict[str, View]](dict)
    for each in views:
        if each["state"] == "running":
            running[each["team"]][each["sandboxID"]] = each
    for team, by_id in running.items():
        for sandbox_id, sample in (await call.engine.latest_samples(team, list(by_id))).items():
            by_id[sandbox_id]["use"] = metric_view(sample)
