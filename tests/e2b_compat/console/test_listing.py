"""Paging through the joined list, over an engine that holds its sandboxes in a list."""

import asyncio
import json
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlencode

from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from e2b_compat.console import listing
from e2b_compat.control.call import Call
from engine import Census, SandboxHistory, SandboxStatus, State
from engine.history import events
from tests.support.records import sandbox_record

TEAMS = ("a", "b", "c")
SANDBOXES = st.tuples(
    st.sampled_from(TEAMS),
    st.sampled_from(["running", "paused", "ended"]),
    st.integers(1, 5),
    st.sampled_from(["Red", "green"]),
)


class Engine:
    def __init__(self, sandboxes):
        self.rows, self.rows_read = [], 0
        for number, (team, state, moment, colour) in enumerate(sandboxes):
            kept = State.PAUSED if state == "paused" else State.RUNNING
            fields = {"metadata": {"colour": colour}, "started_at": moment, "state": kept}
            self.rows.append(
                ((moment, f"s{number}"), state, sandbox_record(f"s{number}", team, **fields))
            )
        self.rows.sort(reverse=True)

    def _page(self, owner, ended, matches, after, limit):
        rows = (each for each in self.rows if not after or each[0] < after)
        found = [
            it
            for _, state, it in rows
            if it.owner == owner and (state == "ended") == ended and matches(it)
        ]
        self.rows_read += len(found[:limit])
        return found[:limit]

    async def page(self, owner, query, after, limit):
        return [
            SandboxStatus(each, 0) for each in self._page(owner, False, query.matches, after, limit)
        ]

    async def ended(self, owner, metadata, after, limit):
        def history(record):
            with mock.patch("time.time", return_value=record.started_at):
                ending = events.describe(record, "killed")
            return SandboxHistory(ending.sandbox, None, ending.event)

        found = self._page(
            owner, True, lambda it: metadata.items() <= it.options.metadata.items(), after, limit
        )
        return list(map(history, found))

    async def latest_samples(self, _owner, _ids):
        return {}

    async def census(self, owners):
        return dict.fromkeys(owners, Census(0, 0, 0, 0, 0))


def one_page(engine, team="", **query):
    services = SimpleNamespace(engine=engine, teams=SimpleNamespace(limits=TEAMS))
    request = Request({"type": "http", "query_string": urlencode(query).encode()})
    return json.loads(
        asyncio.run(listing.list_sandboxes(Call(services, request, team, "", b""))).body
    )


@given(
    st.lists(SANDBOXES, max_size=25),
    st.sampled_from(["", "a"]),
    st.sampled_from(["live", "running", "paused", "ended", "all"]),
    st.sampled_from(["", "colour=Red", "rED"]),
)
def test_the_pages_hold_each_match_once_and_in_order(sandboxes, team, state, text):
    engine, found, page = Engine(sandboxes), [], {"next": ""}
    with mock.patch.multiple(listing, PAGE=2, MOST_READ=3):
        while page["next"] is not None:
            page = one_page(engine, team, state=state, q=text, nextToken=page["next"])
            found += (each["sandboxID"] for each in page["sandboxes"])
    assert found == [
        record.id
        for _, its_state, record in engine.rows
        if team in ("", record.owner)
        and (state in ("all", its_state) or (state == "live" and its_state != "ended"))
        and (not text or record.options.metadata["colour"] == "Red")
    ]


def test_one_reply_reads_a_bounded_number_of_sandboxes():
    engine = Engine([(TEAMS[number % 3], "paused", number + 1, "Red") for number in range(5000)])
    assert len(one_page(engine, state="all")["sandboxes"]) == listing.PAGE
    assert engine.rows_read <= 2 * listing.PAGE
    page = one_page(engine, state="all", q="absent")
    assert page["next"] and not page["sandboxes"] and engine.rows_read < 1.5 * listing.MOST_READ
