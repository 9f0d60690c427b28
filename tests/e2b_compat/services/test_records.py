"""Keys, teams and the catalog, on real databases."""

import asyncio
import json
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlencode

import pytest
from starlette.requests import Request

from e2b_compat.control import operator, secrets, snapshots, templates
from e2b_compat.control.call import Call
from e2b_compat.control.paging import encode_cursor
from e2b_compat.services.bundle import MIGRATIONS
from e2b_compat.services.credentials import Credentials, key_id
from e2b_compat.services.teams import Teams
from engine import (
    BUILT_IN,
    Database,
    InvalidRequest,
    Limits,
    LocalEngine,
    Secret,
    Tasks,
)
from engine.store.tables import Tables
from engine.templates.catalog import Catalog
from tests.support.records import build_record as build


def call(services, query=(), **path):
    scope = {"type": "http", "query_string": urlencode(query).encode(), "path_params": path}
    return Call(services, Request(scope), "a", "", b"")


@pytest.fixture
async def database(tmp_path):
    database = await Database.open(tmp_path / "api.db", MIGRATIONS)
    yield database
    await database.close()


@pytest.fixture
async def catalog(tmp_path):
    tables = await Tables.open(tmp_path / "engine.db")
    yield Catalog(tables, mock.AsyncMock(), Tasks(), lambda: None)
    await tables.close()


async def loaded(database):
    credentials, teams = Credentials(database, b"key"), Teams(database, {})
    await credentials.load()
    await teams.load()
    return credentials, teams


async def cancel_while_writing(database, work):
    """Cancel `work` during its database write, and wait for every task that it left running."""
    write, others = database.write, asyncio.all_tasks()

    async def interrupted(*statements):
        asyncio.get_running_loop().call_soon(task.cancel)
        await write(*statements)

    database.write, task = interrupted, asyncio.create_task(work)
    while running := asyncio.all_tasks() - others:
        await asyncio.wait(running)
    assert task.cancelled()


CHANGES = {
    "revoke": lambda credentials, _, key: credentials.revoke(key_id(key)),
    "new key": lambda credentials, *_: credentials.new_api_key("default", ""),
    "new team": lambda _, teams, __: teams.create("new", Limits(1, 2)),
    "limits": lambda _, teams, __: teams.set_limits("default", Limits(1, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_after_a_cancelled_change_the_server_agrees_with_its_database(database, change):
    def state(credentials, teams):
        return credentials.all_keys(), dict(teams.limits)

    live = await loaded(database)
    key, before = await live[0].new_api_key("default", ""), state(*live)
    await cancel_while_writing(database, CHANGES[change](*live, key))
    assert before != state(*live) == state(*await loaded(database))


async def test_a_cancelled_revocation_still_replaces_the_published_key(database):
    async def publish():
        published.append(await credentials.new_api_key("default", ""))

    credentials, published = (await loaded(database))[0], []
    await publish()
    services = SimpleNamespace(credentials=credentials, publish=publish, tasks=Tasks())
    revoking = operator.revoke_key(call(services, key=key_id(published[0])))
    await cancel_while_writing(database, revoking)
    assert [credentials.team_of(key) for key in published] == [None, "default"]


@pytest.mark.parametrize("by", ["name", "id"])
@pytest.mark.parametrize("tags", [["default"], ["new"], []])
async def test_a_built_in_template_that_takes_a_checked_name_is_not_changed(catalog, by, tags):
    catalog.check_name("a", "base")
    built_in = await catalog.add(BUILT_IN, "base", {"default": build("ours")})
    with pytest.raises(InvalidRequest, match="built-in"):
        await catalog.add("a", getattr(built_in, by), dict.fromkeys(tags, build("theirs", "s")))
    assert catalog.get("b", "base") == built_in


async def test_a_team_keeps_a_name_that_it_had_before_the_built_in_template(catalog):
    await catalog.add("a", "base", {"default": build("first", "s")})
    await catalog.add(BUILT_IN, "base", {"default": build("ours")})
    await catalog.add("a", "base", {"default": build("second", "s")})
    assert [catalog.resolve(team, "base").build.id for team in "ab"] == ["second", "ours"]


async def pages(handler, services, limit, token=""):
    items = []
    while token is not None:
        query = {"limit": limit, "nextToken": token}
        response = await handler(call(services, query, template="built"))
        page, token = json.loads(response.body), response.headers.get("x-next-token")
        items += page["builds"] if isinstance(page, dict) else page
    return items


@pytest.fixture
async def services(catalog, monkeypatch):
    """Services whose templates, snapshots and secrets all have the same creation time."""
    monkeypatch.setattr("engine.templates.catalog.time", SimpleNamespace(time=lambda: 1.0))
    for name in "xy":
        await catalog.add("a", name, dict.fromkeys(["default", "v1", "v2"], build(name, "s")))
    for name in ("built", "second", "third"):
        await catalog.add("a", name, {tag: build(tag) for tag in ("default", "v1", "v2")})
    same = {"owner": "a", "version": 1, "metadata": {}, "created_at": 1.0, "updated_at": 1.0}
    kept = [Secret(id=each, name=each, handle=each, ciphertext=b"", **same) for each in "xyz"]
    parts = dict.fromkeys(LocalEngine.__dataclass_fields__) | {
        "catalog": catalog,
        "sandboxes": SimpleNamespace(spawns={}),
        "builds": SimpleNamespace(history=lambda _: []),
        "vault": SimpleNamespace(owned_by=lambda _: kept),
    }
    return SimpleNamespace(engine=LocalEngine(**parts))


@pytest.mark.parametrize(
    "handler",
    [
        snapshots.list_snapshots,
        secrets.list_secrets,
        templates.list_page,
        templates.list_builds,
        templates.describe_with_builds,
    ],
)
async def test_pages_of_any_size_hold_every_item_once(services, handler):
    whole = await pages(handler, services, 100)
    assert len(whole) >= 3
    for limit in (1, 2):
        assert await pages(handler, services, limit) == whole


async def test_a_snapshot_cursor_without_a_tag_leads_to_the_next_snapshot(services, catalog):
    token = encode_cursor((1.0, max(catalog.get("a", name).id for name in "xy")))
    whole = await pages(snapshots.list_snapshots, services, 100)
    assert await pages(snapshots.list_snapshots, services, 1, token) == whole[3:]
