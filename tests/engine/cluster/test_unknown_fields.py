"""During an upgrade, an older release writes records that a newer one wrote."""

import json

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.cluster.unknown_fields import encode_with, unknown_fields
from engine.records import SandboxRecord, State, Template
from engine.store.repository import Put
from engine.store.schema import as_json, decode
from tests.support.records import build_record, sandbox_record, template_record

STRUCTS = [(), ("options",), ("options", "egress"), ("environment",), ("shape",)]
texts = st.text(st.characters(codec="utf-8"), max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
paths = st.builds(lambda path, name: (*path, f"new {name}"), st.sampled_from(STRUCTS), texts)
metadata = st.dictionaries(texts | st.just("id"), texts, max_size=2)


def newer(record, additions):
    """Return the record as a release would write it that has these further fields, by path."""
    whole = json.loads(as_json(record))
    for (*steps, name), value in additions.items():
        holder = whole
        for step in steps:
            holder = holder[step]
        holder[name] = value
    return whole


def rewritten(kind, stored, record):
    text = json.dumps(stored)
    return json.loads(encode_with(record, unknown_fields(text, decode(kind, "key", text))))


@given(st.dictionaries(paths, values, max_size=4), metadata, metadata)
def test_a_write_changes_what_it_knows_and_keeps_the_rest(additions, before, after):
    old = sandbox_record("s", metadata=before, paused_at=1.0)
    new = sandbox_record("s", metadata=after, state=State.RUNNING)
    assert rewritten(SandboxRecord, newer(old, additions), new) == newer(new, additions)


def test_a_builds_fields_go_neither_to_its_successor_nor_outlive_it():
    old = template_record("t", "a", "kept", "replaced", "removed")
    stored = newer(old, {("builds", tag, "new"): tag for tag in old.builds})
    new = replace(old, builds={"v0": old.builds["v0"], "v1": build_record("successor")})
    assert rewritten(Template, stored, new) == newer(new, {("builds", "v0", "new"): "v0"})


def test_the_fields_of_a_builds_parts_do_not_go_to_its_successors_parts():
    old = template_record("t", "a", "kept", "replaced")
    stored = newer(old, {("builds", tag, "environment", "new"): tag for tag in old.builds})
    new = replace(old, builds=old.builds | {"v1": build_record("successor")})
    kept = {("builds", "v0", "environment", "new"): "v0"}
    assert rewritten(Template, stored, new) == newer(new, kept)


async def test_a_node_keeps_them_through_a_claim_a_restart_and_a_change_of_a_template(members):
    async def stored(table):
        return json.loads(await members.database.value(f"SELECT record FROM {table}"))

    additions, sandbox, template = {("new",): [1]}, sandbox_record("s"), template_record("t", "a")
    await members.records.commit(Put(sandbox), Put(template))
    for table, record in (("sandboxes", sandbox), ("catalog", template)):
        text = json.dumps(newer(record, additions))
        await members.database.value(f"UPDATE {table} SET record = $1", text)

    node = await members.node("n")
    await node.repository.claim("s", even_if_suspended=False)
    await node.repository.commit(Put(replace(sandbox, state=State.RUNNING)))
    node = await members.node("n")
    await node.repository.unpaused()
    for number in (2, 3):
        await node.repository.commit(Put(sandbox := replace(sandbox, disk_mib=number)))
        await node.tables.templates.put(template := replace(template, created_at=number + 0.5))
    assert await stored("sandboxes") == newer(sandbox, additions)
    assert await stored("catalog") == newer(template, additions)
