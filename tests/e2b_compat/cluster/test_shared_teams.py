import asyncio
import time
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.core import GaugeMetricFamily

from e2b_compat.cluster.shared import locks
from e2b_compat.cluster.shared.sql import escaped, unescaped
from e2b_compat.services import gaps
from e2b_compat.services.credentials import key_id
from engine import Limits, Unavailable
from tests.e2b_compat.cluster.shared_fronts import answer, outage
from tests.e2b_compat.cluster.shared_fronts import cluster as cluster
from tests.e2b_compat.cluster.shared_fronts import fronts as fronts
from tests.support.waiting import until

TEAMS, KEYS = "/operator/teams", "/operator/keys"


async def new_team(front, label=""):
    await front.json("POST", TEAMS, {"name": "red"})
    return (await front.json("POST", KEYS, {"team": "red", "label": label}))["key"]


@given(st.text("\0\1\2\3a"))
def test_any_text_can_be_stored(text):
    assert "\0" not in escaped(text) and unescaped(escaped(text)) == text


async def test_fronts_publish_one_key_and_replace_it_once_when_it_is_revoked(cluster, fronts):
    a, b = fronts
    first, late = a.key, await cluster.start()
    assert b.key == late.key == first and len(await a.json("GET", KEYS)) == 1
    assert await a.status("DELETE", f"{KEYS}/{key_id(first)}") == 204
    assert a.key != first
    await until(lambda: b.key == late.key == a.key)
    assert [each["id"] for each in await b.json("GET", KEYS)] == [key_id(a.key)]


async def test_a_change_holds_for_the_very_next_request_to_another_front(fronts):
    a, b = fronts
    await b.freeze()
    key = await new_team(a)
    assert await b.status("GET", "/gaps", key=key) == 200
    await a.json("PATCH", f"{TEAMS}/red", {"suspended": True})
    fields = {"team": "red", "label": "a", "expires": str(int(time.time()) + 600)}
    fields["signature"] = a.services.credentials.upload_signature(**fields)
    assert await b.status("PUT", f"/template-uploads?{urlencode(fields)}") == 403
    assert await b.status("GET", "/gaps", key=key) == 403
    await a("DELETE", f"{KEYS}/{key_id(key)}")
    assert await b.status("GET", "/gaps", key=key) == 401
    assert await a.status("DELETE", f"{TEAMS}/red?force=true") == 204
    assert 'team="red"' not in await b.metrics()
    assert [each["name"] for each in await b.json("GET", TEAMS)] == ["default"]


async def test_a_key_and_its_last_use_reach_other_fronts_unasked(cluster, fronts):
    a, b = fronts
    key = await new_team(a, "nul\0")
    await until(lambda: b.services.credentials.team_of(key) == "red")
    version = await cluster.database.value("SELECT version FROM api_version")
    await b.json("GET", "/gaps", key=key)
    listed = await answer(lambda: a.json("GET", KEYS), lambda keys: keys[1]["last_used"])
    assert listed[1]["label"] == "nul\0"
    assert await cluster.database.value("SELECT version FROM api_version") == version


async def test_changes_through_two_fronts_at_once_lose_nothing(fronts):
    made = await asyncio.gather(*(each.status("POST", TEAMS, {"name": "red"}) for each in fronts))
    assert sorted(made) == [201, 409]
    names = ["max_sandboxes", "max_disk_mib", "max_memory_mib", "max_vcpus"]
    await asyncio.gather(
        *(fronts[n % 2].json("PATCH", f"{TEAMS}/red", {name: n}) for n, name in enumerate(names))
    )
    red = (await fronts[0].json("GET", TEAMS))[1]
    assert [red[name] for name in names] == [0, 1, 2, 3]


async def test_a_team_that_is_being_deleted_gets_no_key_and_stays_suspended(cluster, fronts):
    (a, b), engine = fronts, cluster.engine
    await new_team(a)
    engine.gate.clear()
    deleting = asyncio.create_task(a.status("DELETE", f"{TEAMS}/red?force=true"))
    await until(lambda: engine.erased)
    others = asyncio.gather(
        b.status("POST", KEYS, {"team": "red"}),
        b.status("PATCH", f"{TEAMS}/red", {"suspended": False}),
    )
    assert (await b.json("GET", TEAMS))[1]["suspended"]
    engine.gate.set()
    assert (await deleting, await others) == (204, [404, 404])
    assert [each["team"] for each in await b.json("GET", KEYS)] == ["default"]


async def test_a_front_that_stalls_loses_a_teams_lock_and_cannot_write(fronts, monkeypatch):
    a, b = fronts
    await a.freeze()
    async with a.services.teams.locked("default"):
        monkeypatch.setattr(locks, "_LEASE_S", 0.1)
        await b.json("PATCH", f"{TEAMS}/default", {"max_vcpus": 2})
        with pytest.raises(Unavailable):
            await a.services.teams.set_limits("default", Limits())
    assert (await a.json("GET", TEAMS))[0]["max_vcpus"] == 2


async def test_gaps_are_counted_and_bounded_across_fronts(fronts, monkeypatch):
    a, b = fronts
    monkeypatch.setattr(gaps, "MAX_PER_TEAM", 2)

    async def counts(front):
        return {each["what"]: each["count"] for each in await front.json("GET", "/gaps")}

    await a("GET", "/one")
    a.services.gaps.note("default", "unknown route", "nul\0", {})
    await answer(lambda: counts(b), lambda found: len(found) == 2)
    await b.freeze()
    await b("GET", "/one"), await b("GET", "/three")
    assert await counts(b) == {"GET /one": 2, "nul\0": 1, "(others)": 1}
    assert 'e2b_compat_gaps_total{kind="unknown route",team="default"} 4.0' in await a.metrics()


async def test_without_the_database_a_front_refuses_but_is_healthy(fronts, postgres, caplog):
    class Added:
        def collect(self):
            yield GaugeMetricFamily("added", "", 7)

    a, _ = fronts
    a.services.metrics.add(Added())
    async with outage(postgres):
        assert (await a.status("GET", "/gaps"), await a.status("GET", "/health")) == (503, 204)
        text = await a.metrics()
        assert "database_up 0.0" in text and "process_cpu" in text and "added 7" in text
        assert "e2b_compat_sandboxes" not in text
        await until(lambda: caplog.text.count("Cannot follow keys") == 2)
    assert await a.status("GET", "/gaps") == 200 and "database_up 1.0" in await a.metrics()
    assert caplog.text.count("Cannot follow keys") == 2
