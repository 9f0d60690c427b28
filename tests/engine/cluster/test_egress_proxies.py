"""A node of an earlier release would run a sandbox without its proxy."""

from unittest.mock import AsyncMock

import pytest

from engine.cluster.front.roster import Roster
from engine.cluster.front.sandboxes import SandboxCalls
from engine.cluster.members import Report
from engine.cluster.node.presence import Presence
from engine.errors import Unavailable
from engine.records import Egress, EgressProxy, Options

PROXIED = Egress(proxy=EgressProxy("a.test", 1080))


async def test_a_proxy_is_refused_until_every_node_knows_what_it_is(members):
    dispatcher, locator = AsyncMock(roster=Roster(members.database)), AsyncMock()
    calls = SandboxCalls(members.records, dispatcher, locator, AsyncMock())
    old = await members.node("old")
    await calls.create("a", "base", Options(1))
    with pytest.raises(Unavailable, match="upgraded"):
        await calls.create("a", "base", Options(1, egress=PROXIED))
    with pytest.raises(Unavailable, match="upgraded"):
        await calls.set_egress("a", "s", PROXIED)
    assert (dispatcher.place.await_count, locator.at.await_count) == (1, 0)

    await Presence(old.lease, Report()).beat()
    await calls.create("a", "base", Options(1, egress=PROXIED))
    await calls.set_egress("a", "s", PROXIED)
    assert (dispatcher.place.await_count, locator.at.await_count) == (2, 1)
