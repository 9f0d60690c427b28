"""All that happened to one sandbox, in one list."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.egress import decision_view
from e2b_compat.control.history import event_view, process_view
from e2b_compat.control.paging import MAX_PAGE, Place, page
from e2b_compat.http.bodies import JsonResponse, timestamp
from e2b_compat.http.requests import choice_parameter
from engine import LAST_WORDS, Decision, EventKind, EventQuery, LogEntry, Process

_CHANGES_OF_STATE: tuple[EventKind, ...] = ("created", "paused", "resumed", "killed")
_MOST_REFUSALS = 50
_RUN_S = 5
_T = TypeVar("_T")


class _Entry(NamedTuple):
    place: Place
    type: str
    is_problem: bool
    view: Callable[[], dict[str, object]]  # Made only for the few that are on the page.


async def list_entries(call: Call) -> Response:
    sources = {
        "lifecycle": _events,
        "process": _processes,
        "network": _decisions,
        "warning": _warnings,
    }
    shown = choice_parameter(call.request, "show", "all", "problems", *sources)
    await call.services.notes.flush()
    wanted = [sources[shown]] if shown in sources else sources.values()
    entries = [
        entry
        for source in wanted
        for entry in await source(call)
        if entry.is_problem or shown != "problems"
    ]
    return page(call.request, entries, lambda each: each.place, _view)


async def list_refusals(call: Call) -> Response:
    """Return the latest refusal of each name or address, with how often it was refused."""
    latest: dict[str, tuple[Decision, int]] = {}
    for each in await call.engine.decisions(call.team, call.sandbox_id):
        if not each.allowed and (target := each.name or each.address):
            latest[target] = each, latest.pop(target, (each, 0))[1] + 1
    newest = list(reversed(latest.values()))[:_MOST_REFUSALS]
    return JsonResponse([decision_view(each) | {"count": count} for each, count in newest])


async def _events(call: Call) -> list[_Entry]:
    # Asked for apart, so that many new timeouts cannot crowd out the changes of state.
    queries = EventQuery(call.sandbox_id), EventQuery(call.sandbox_id, _CHANGES_OF_STATE)
    found = {
        record.id: record.event
        for query in queries
        for record in await call.engine.lifecycle_events(call.team, query, MAX_PAGE)
    }
    return [
        _Entry(
            (event.time, f"lifecycle {key}"),
            "lifecycle",
            event.cause.reason in ("lost", "damage", "timeout"),
            functools.partial(event_view, event),
        )
        for key, event in found.items()
    ]


async def _processes(call: Call) -> list[_Entry]:
    def has_failed(process: Process) -> bool:
        start, end = process
        if end is None or end.code == 0:
            return False
        return not start.terminal or end.out_of_memory or end.timed_out  # A kill closes a terminal.

    def view(process: Process) -> dict[str, object]:
        return process_view(process) | {"terminal": process.start.terminal}

    found = await call.engine.processes(call.team, call.sandbox_id)
    return _entries("process", ((each.start.time, has_failed(each), each) for each in found), view)


async def _decisions(call: Call) -> list[_Entry]:
    """A run of equal decisions is one entry. Each lookup by a program makes several."""

    def gist(decision: Decision) -> tuple[object, ...]:
        detail = "" if decision.kind == "dns" else decision.detail
        what = decision.kind, decision.reason, decision.name, decision.address, decision.port
        return *what, detail, decision.time // _RUN_S

    def view(run: list[Decision]) -> dict[str, object]:
        return decision_view(run[0]) | {"count": len(run)}

    found = await call.engine.decisions(call.team, call.sandbox_id)
    runs = (list(run) for _, run in itertools.groupby(found, gist))
    return _entries("network", ((run[0].time, not run[0].allowed, run) for run in runs), view)


async def _warnings(call: Call) -> list[_Entry]:
    def view(entry: LogEntry) -> dict[str, object]:
        return {"message": entry.message}

    found = await call.engine.logs(call.team, call.sandbox_id)
    chosen = (each for each in found if each.level != "info" or each.message.startswith(LAST_WORDS))
    return _entries("warning", ((each.time, True, each) for each in chosen), view)


def _entries(
    kind: str, marked: Iterable[tuple[float, bool, _T]], view: Callable[[_T], dict[str, object]]
) -> list[_Entry]:
    return [
        _Entry((moment, f"{kind} {number:05}"), kind, is_problem, functools.partial(view, item))
        for number, (moment, is_problem, item) in enumerate(marked)
    ]


def _view(entry: _Entry) -> dict[str, object]:
    moment, key = entry.place
    common = {"id": key, "type": entry.type, "problem": entry.is_problem}
    return entry.view() | common | {"timestamp": timestamp(moment)}
