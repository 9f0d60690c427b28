"""Each node has a copy of the templates and secrets, and any of them may change those."""

import asyncio
from types import SimpleNamespace

import pytest

from engine.egress.vault import Vault
from engine.errors import AlreadyExists
from engine.templates.catalog import Catalog, Reference
from engine.util.tasks import Tasks
from tests.support.records import build_record, template_record


async def nothing(*_):
    pass


@pytest.fixture
async def nodes(members):
    made = [await members.node(name) for name in ("n1", "n2")]
    for node in made:
        node.catalog = Catalog(node.tables, SimpleNamespace(publish=nothing), Tasks(), lambda: None)
        node.vault = Vault(node.tables.secrets, bytes(32), Tasks(), nothing)
    return made


def tag(node, name):
    return node.catalog.add("a", "app", {name: build_record(name)})


async def tags_seen(nodes):
    """Return the tags of the team's only template, on which the nodes must agree."""
    for node in nodes:
        await node.tables.refresh()
    [template] = nodes[0].catalog.templates("a")
    assert all(node.catalog.find("a", Reference.parse("app")) == template for node in nodes)
    return set(template.builds)


async def test_two_nodes_that_make_and_change_one_template_at_once_lose_no_tag(nodes):
    names = [f"v{number}" for number in range(12)]
    await asyncio.gather(*(tag(nodes[number % 2], name) for number, name in enumerate(names)))
    assert await tags_seen(nodes) == set(names)


async def test_a_secrets_name_is_taken_once_and_each_update_counts(nodes):
    creates = (node.vault.create("a", "key", "value", {}, random_handle=False) for node in nodes)
    answers = await asyncio.gather(*creates, return_exceptions=True)
    assert sum(isinstance(each, AlreadyExists) for each in answers) == 1
    updated = await asyncio.gather(
        *(each.vault.update("a", "key", "v", None) for each in nodes * 4)
    )
    assert sorted(each.version for each in updated) == list(range(2, 10))


async def test_a_change_does_not_bring_back_what_another_node_has_just_deleted(nodes):
    slow, quick = nodes
    await tag(slow, "deleted")
    table = slow.tables.templates
    [template] = table.rows.values()
    async with slow.line.overtaken(table.put(template)) as late:
        await quick.catalog.delete("a", "app", lambda _: True)
    assert "changed meanwhile" in str(late.exception())
    await tag(slow, "new")
    assert await tags_seen(nodes) == {"new"}


async def test_a_deletion_does_not_take_a_tag_that_it_has_not_seen(nodes):
    slow, quick = nodes
    template = await slow.catalog.add("a", "app", {})
    async with slow.line.overtaken(slow.tables.templates.delete(template.id)) as late:
        await tag(quick, "built")
    assert await tags_seen(nodes) == {"built"}
    assert "changed meanwhile" in str(late.exception())


async def test_a_second_deletion_does_not_hide_the_names_new_owner(nodes):
    slow, quick = nodes
    template = await tag(slow, "old")
    async with slow.line.overtaken(slow.tables.templates.delete(template.id)) as late:
        await quick.catalog.delete("a", "app", lambda _: True)
        await tag(quick, "new")
    assert await tags_seen(nodes) == {"new"}
    assert "changed meanwhile" in str(late.exception())


async def test_a_node_that_has_missed_forgotten_deletions_loads_everything_again(members, nodes):
    away, busy = nodes
    await busy.tables.templates.put(template_record("gone", "a"), template_record("kept", "a"))
    await away.tables.refresh()
    await busy.tables.templates.delete("gone")
    await busy.tables.templates.put(template_record("new", "a"))
    await members.database.value("UPDATE catalog SET changed_at = now() - interval '2 days'")
    await members.upkeep().tidy()
    assert await members.database.value("SELECT count(*) FROM catalog") == 2

    changes = []
    away.tables.templates.follow(lambda old, new: changes.append((old and old.id, new and new.id)))
    changes.clear()
    await away.tables.refresh()
    assert changes == [("gone", None), (None, "new")]
    assert away.tables.templates.rows == busy.tables.templates.rows


async def test_a_node_follows_the_teams_limits(members, nodes):
    for sql, wanted in (
        ("INSERT INTO teams (name, max_sandboxes, created_at) VALUES ('a', 1, 0)", {"a": 1}),
        ("UPDATE teams SET max_sandboxes = 2", {"a": 2}),
        ("DELETE FROM teams", {}),
    ):
        await members.database.value(sql)
        await nodes[0].tables.refresh()
        assert {key: each.sandboxes for key, each in nodes[0].repository.limits.items()} == wanted
