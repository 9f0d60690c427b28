import asyncio
import itertools
import json
import math

import msgspec

from e2b_compat.cluster.shared import couriers, webhook_store
from e2b_compat.services.webhooks import store
from e2b_compat.services.webhooks.courier import signature
from tests.e2b_compat.cluster.shared_fronts import HOOK, HOOKS, answer, outage
from tests.e2b_compat.cluster.shared_fronts import cluster as cluster
from tests.e2b_compat.cluster.shared_fronts import fronts as fronts
from tests.support.waiting import until


async def new_hook(front):
    return f"{HOOKS}/{(await front.json('POST', HOOKS, HOOK))['id']}"


async def deliver(engine, front, path):
    """Make an event, and wait until its delivery is on record."""
    engine.emit()
    await answer(
        lambda: front.json("GET", f"{path}/deliveries"),
        lambda page: engine.events[-1].id in [each["eventId"] for each in page["data"]],
    )


def delivered(engine):
    return [json.loads(body)["id"] for _, _, body in engine.posts]


async def test_each_event_is_sent_once_as_the_webhook_is_at_that_moment(cluster):
    a, b, engine = await cluster.start(), await cluster.start(), cluster.engine
    await b.freeze()  # So the courier is on the other front.
    engine.emit()
    path = await new_hook(b)
    await deliver(engine, b, path)
    await b.json("PATCH", path, {"url": "http://second.test/", "signatureSecret": "new"})
    await deliver(engine, a, path)
    url, headers, body = engine.posts[-1]
    assert (url, headers["e2b-signature"]) == ("http://second.test/", signature(b"new", body))
    await b.json("PATCH", path, {"enabled": False})
    engine.emit()
    assert not (await a.json("GET", path))["enabled"]
    await b.json("PATCH", path, {"enabled": True})
    await deliver(engine, a, path)
    assert delivered(engine) == ["e2", "e3", "e5"]
    assert (await b.json("GET", f"{path}/stats"))["total"] == 3
    assert (await b.status("DELETE", path), await a.status("GET", path)) == (200, 404)


async def test_another_front_goes_on_where_a_stopped_or_dead_one_was(cluster, monkeypatch):
    monkeypatch.setattr(couriers, "_LEASE_S", 3600)
    a, engine = await cluster.start(), cluster.engine
    path = await new_hook(a)
    await deliver(engine, a, path)
    b = await cluster.start()
    await deliver(engine, b, path)
    await a.stop()
    await deliver(engine, b, path)
    await b.freeze()
    c = await cluster.start()
    await cluster.database.value("UPDATE api_webhooks SET renewed_at = now() - interval '2h'")
    await deliver(engine, c, path)
    assert delivered(engine) == ["e1", "e2", "e3", "e4"]


async def test_an_event_during_an_outage_is_delivered_afterwards(cluster, fronts, postgres):
    await deliver(cluster.engine, fronts[1], await new_hook(fronts[0]))
    async with outage(postgres):
        cluster.engine.emit()
    await until(lambda: "e2" in delivered(cluster.engine))


async def test_changes_through_two_fronts_at_once_lose_nothing(fronts):
    a, b = fronts
    path = await new_hook(a)
    changes = {"name": "nul\0"}, {"url": "http://second.test/"}
    await asyncio.gather(a.json("PATCH", path, changes[0]), b.json("PATCH", path, changes[1]))
    assert (await a.json("GET", path)).items() >= (changes[0] | changes[1]).items()
    made = await asyncio.gather(*(each.status("POST", HOOKS, HOOK) for each in fronts * 12))
    assert sorted(made) == [201] * 19 + [400] * 5
    assert await a.json("GET", HOOKS) == await b.json("GET", HOOKS)


async def test_attempts_are_kept_and_found_as_on_one_machine(cluster, tmp_path, monkeypatch):
    for module in (store, webhook_store):
        monkeypatch.setattr(module, "KEPT_ATTEMPTS", 15)
    front = await cluster.start()
    path = await new_hook(front)
    await deliver(cluster.engine, front, path)
    shared, hook = front.services.webhooks.store, path.rpartition("/")[2]
    everything = store.AttemptQuery(0, math.inf, (), (True, False), True, None)
    (model,) = await shared.attempts(hook, everything, 1)

    async def observed(kept):
        for n in range(20):
            fields = {"kind": ("created", "killed")[n % 2], "error_class": "x" if n % 3 else None}
            fields |= {"id": str(n), "event_number": n // 3, "time": n * 19.9, "duration_ms": n}
            await kept.add_attempt(hook, msgspec.structs.replace(model, **fields), 0)
        found = [await kept.buckets(hook, 0, 350, 60), await kept.progress(hook, 2)]
        await kept.forget_attempts(hook, 130)
        choices = (0, 200), (300, math.inf), ((), ("killed",)), ([True], [True, False])
        for query in itertools.product(*choices, (True, False), (None, 4)):
            found.append(await kept.attempts(hook, store.AttemptQuery(*query), 2))
        return found

    single = await store.WebhookStore.open(tmp_path / "webhooks.db", b"key")
    cluster.stack.push_async_callback(single.close)
    assert await observed(shared) == await observed(single)
    assert (await shared.load())[0][1] == 1  # The position has not gone back.
