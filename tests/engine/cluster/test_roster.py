"""A front's choice among the nodes."""

import collections

import pytest

from engine.cluster.front.roster import Need, Roster

ANY = Need()


@pytest.fixture
def choices(members):
    """Return where a front that has just read the nodes' reports puts many calls."""

    async def choose(need=ANY, tried=(), count=100):
        roster = Roster(members.database)
        await roster.refresh()
        chosen = (roster.choose(need, tried) for _ in range(count))
        return collections.Counter(each and each.name for each in chosen)

    return choose


async def test_only_a_node_that_is_heard_and_open_gets_new_sandboxes(members, choices):
    await members.node("open", load=0.9, templates=[])
    for state in ("cordoned", "draining", "drained", "starting", "restarting"):
        await members.node(state, state=state, templates=["t"])
    for name in ("silent", "just cordoned"):
        await members.node(name, templates=["t"])
    await (await members.node("gone", templates=["t"])).lease.give_up()
    await members.silence("silent", 4)
    await members.database.value("UPDATE nodes SET wish = 'cordoned' WHERE id = 'just cordoned'")

    for home in (None, "silent", "cordoned", "just cordoned", "gone"):
        assert set(await choices(Need(home=home, template="t"))) == {"open"}
    serving = {"open", "cordoned", "draining", "drained", "just cordoned"}
    assert set(await choices(Need(room=False))) <= serving
    assert set(await choices(Need(room=False, home="cordoned"))) == {"cordoned"}


async def test_a_node_that_is_a_little_late_is_tried_only_when_no_other_is_left(members, choices):
    for name, silent_s in (("heard", 0), ("late", 4), ("silent", 16)):
        await members.node(name)
        await members.silence(name, silent_s)
    assert set(await choices()) == {"heard"}
    assert set(await choices(tried={"heard"})) == {"late"}
    assert set(await choices(tried={"heard", "late"})) == {None}


async def test_saved_memory_goes_only_to_its_own_platform(members, choices):
    await members.node("same", platform="here", load=0.9)
    await members.node("other", platform="there", templates=["t"])
    assert set(await choices(Need(platform="here", home="other", template="t"))) == {"same"}
    assert set(await choices(Need(platform="nowhere"))) == {None}


async def test_the_home_node_is_preferred_while_it_has_room_and_has_not_refused(members, choices):
    await members.node("home", load=0.9, free_memory_mib=512)
    await members.node("idle", free_memory_mib=9999)
    assert set(await choices(Need(home="home", memory_mib=512))) == {"home"}
    assert set(await choices(Need(home="home", memory_mib=513), count=10)) == {"idle"}
    assert set(await choices(Need(home="home"), tried={"home"})) == {"idle"}


async def test_a_burst_between_two_reports_evens_the_loads_out(members, choices):
    await members.node("fuller", load=0.4, sandboxes=40, templates=["t"])
    await members.node("emptier", load=0.345, sandboxes=34)
    assert await choices(count=1) == {"emptier": 1}
    assert await choices(Need(template="t"), count=1) == {"fuller": 1}
    assert await choices(count=25) == {"emptier": 15, "fuller": 10}


async def test_calls_with_one_affinity_stay_on_their_node_when_another_leaves(members, choices):
    nodes = {name: await members.node(name) for name in "abcd"}
    [chosen] = await choices(Need(affinity="a team"))
    await next(node for name, node in nodes.items() if name != chosen).lease.give_up()
    assert set(await choices(Need(affinity="a team"))) == {chosen}
