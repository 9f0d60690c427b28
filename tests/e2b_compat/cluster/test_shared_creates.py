import asyncio

import pytest

from e2b_compat.cluster.shared import creates
from engine import HostFull, OutcomeUnknown
from tests.e2b_compat.cluster.shared_fronts import answer, outage
from tests.e2b_compat.cluster.shared_fronts import cluster as cluster
from tests.e2b_compat.cluster.shared_fronts import fronts as fronts
from tests.support.waiting import until


def code(reply):
    return reply.status_code, reply.json().get("error_code", "").removeprefix("idempotency_")


async def held_create(engine, front):
    engine.gate.clear()
    task = asyncio.create_task(front.create("k"))
    await until(lambda: engine.created)
    return task


async def test_a_key_makes_one_sandbox_whichever_fronts_are_asked(cluster, fronts):
    replies = await asyncio.gather(*(each.create("k") for each in fronts * 4))
    assert {code(each) for each in replies} <= {(201, ""), (409, "in_progress")}
    first, second = [(await each.create("k")).json() for each in fronts]
    assert first == second and first["sandboxID"] == "s0" and len(cluster.engine.created) == 1
    assert code(await fronts[1].create("k", "other")) == (409, "request_mismatch")


async def test_a_create_is_in_progress_for_as_long_as_its_front_lives(cluster, fronts, monkeypatch):
    (a, b), engine = fronts, cluster.engine
    task = await held_create(engine, a)
    renewed = "SELECT renewed_at FROM api_creates"
    first = await cluster.database.value(renewed)
    await answer(lambda: cluster.database.value(renewed), lambda found: found > first)
    assert code(await b.create("k")) == (409, "in_progress")
    await a.freeze()
    monkeypatch.setattr(creates, "_LEASE_S", 0.1)
    await answer(lambda: b.create("k"), lambda reply: code(reply) == (422, "outcome_unknown"))
    engine.gate.set()
    assert (await task).json() == (await b.create("k")).json()


@pytest.mark.parametrize(
    ("failure", "then"),
    [(HostFull("full"), (201, "")), (OutcomeUnknown("silent"), (422, "outcome_unknown"))],
)
async def test_a_key_is_freed_only_if_nothing_was_made(cluster, fronts, failure, then):
    cluster.engine.failure = failure
    assert (await fronts[0].create("k")).is_error
    cluster.engine.failure = None
    assert code(await fronts[1].create("k")) == then


async def test_a_create_that_ends_in_an_outage_is_recorded_later(cluster, fronts, postgres):
    a, b = fronts
    task = await held_create(cluster.engine, a)
    async with outage(postgres):
        cluster.engine.gate.set()
        made = (await task).raise_for_status().json()
    again = await answer(lambda: b.create("k"), lambda reply: reply.status_code != 409)
    assert again.json() == made


async def test_old_keys_can_be_used_again_and_are_deleted_in_the_background(cluster):
    front, database = await cluster.start(), cluster.database
    await front.create("k"), await front.create("other")
    await database.value("UPDATE api_creates SET created_at = created_at - 90000")
    assert (await front.create("k", "other")).json()["sandboxID"] == "s2"
    await cluster.start()
    keys = "SELECT array_agg(key) FROM api_creates"
    await answer(lambda: database.value(keys), lambda found: found == ["k"])
