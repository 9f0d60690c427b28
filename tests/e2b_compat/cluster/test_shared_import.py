import contextlib

import pytest

from e2b_compat.cluster.shared import import_api
from e2b_compat.services.bundle import MIGRATIONS, Services
from e2b_compat.services.credentials import PUBLISHED_LABEL, Credentials
from e2b_compat.services.gaps import Gaps
from e2b_compat.services.metrics import Metrics
from e2b_compat.services.teams import Teams
from e2b_compat.services.webhooks.courier import signature
from e2b_compat.services.webhooks.service import Webhooks
from e2b_compat.services.webhooks.store import WebhookStore
from engine import Database, HostError, Tasks, read_or_make_key
from tests.e2b_compat.cluster.shared_fronts import HOOK, HOOKS, Caller, answer
from tests.e2b_compat.cluster.shared_fronts import cluster as cluster


@contextlib.asynccontextmanager
async def one_machine(home, engine):
    token_key, tasks = read_or_make_key(home / "token.key"), Tasks()
    database = await Database.open(home / "api.db", MIGRATIONS, ballast=False)
    store = await WebhookStore.open(home / "webhooks.db", token_key)
    credentials, teams = Credentials(database, token_key), Teams(database, {})
    parts = engine, credentials, database, "a.test", teams, Gaps(), Metrics(engine, Gaps()), None
    caller = Caller(Services(*parts, webhooks=Webhooks(engine, store, tasks, 7)))
    try:
        await teams.load()
        key = await credentials.new_api_key("default", PUBLISHED_LABEL)
        await caller.publish(key, credentials.operator_key)
        yield caller
    finally:
        await tasks.stop_loops()
        await database.close()
        await store.close()


async def test_a_machines_keys_tokens_teams_and_webhooks_stay_valid(cluster, tmp_path):
    async def seen(caller):
        paths = "/operator/teams", HOOKS, f"{hook}/deliveries", f"{hook}/stats"
        keys = [each | {"last_used": None} for each in await caller.json("GET", "/operator/keys")]
        pages = [await caller.json("GET", each) for each in paths]
        return caller.key, caller.operator_key, keys, pages, (await caller.create("k")).json()

    async def deliver(caller):
        engine.emit()
        total = len(engine.events)
        await answer(lambda: caller.json("GET", f"{hook}/stats"), lambda it: it["total"] == total)

    engine = cluster.engine
    async with one_machine(tmp_path, engine) as single:
        await single.json("PATCH", "/operator/teams/default", {"max_vcpus": 8})
        await single.json("POST", "/operator/teams", {"name": "red", "suspended": True})
        await single.json("POST", "/operator/keys", {"team": "red", "label": "nul\0"})
        hook = f"{HOOKS}/{(await single.json('POST', HOOKS, HOOK))['id']}"
        await deliver(single)
        before = await seen(single)
    await (await cluster.start()).stop()
    for _ in range(2):
        await import_api(cluster.database, cluster.keyring, tmp_path, single.key)
    front = await cluster.start()
    assert await seen(front) == before and engine.halted == ["red"]
    await deliver(front)
    _, (_, headers, body) = engine.posts
    assert headers["e2b-signature"] == signature(b"secret", body)


async def test_the_first_schema_is_imported_but_not_a_directory_without_one(cluster, tmp_path):
    read_or_make_key(tmp_path / "token.key")
    with pytest.raises(HostError, match="No such file"):
        await import_api(cluster.database, cluster.keyring, tmp_path, "")
    old = await Database.open(tmp_path / "api.db", MIGRATIONS[:1], ballast=False)
    await old.write(("INSERT INTO api_keys VALUES ('abc', 'default', 1)", ()))
    await old.close()
    await import_api(cluster.database, cluster.keyring, tmp_path, "")
    front = await cluster.start()
    assert (await front.json("GET", "/operator/keys"))[0]["id"] == "abc"
    assert await front.json("GET", HOOKS) == []
