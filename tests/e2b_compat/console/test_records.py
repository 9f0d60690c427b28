"""Sign-ins and failed creates, on SQLite and on PostgreSQL, and the limit on failed sign-ins."""

import asyncio
import contextlib
import time
from unittest import mock

import pytest

from e2b_compat.cluster.shared.sql import PortableSql
from e2b_compat.console import throttle
from e2b_compat.http.errors import ApiError
from e2b_compat.services import failed_creates, sign_ins
from e2b_compat.services.console_tables import MIGRATIONS
from engine import OPERATOR, Database, Tasks
from engine.cluster import Postgres


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.database)])
def place(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "console.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def database(place):
    if isinstance(place, str):
        shared = await Postgres.open(place, 4)
        await shared.migrate("console", MIGRATIONS)
        opened = PortableSql(shared)
    else:
        opened = await Database.open(place, MIGRATIONS, ballast=False)
    yield opened
    await opened.close()


def later(seconds):
    return mock.patch("time.time", return_value=time.time() + seconds)


async def test_a_link_signs_one_of_many_callers_in_and_only_while_it_is_new(database):
    kept = sign_ins.SignIns(database)
    link, stale = await kept.new_link(), await kept.new_link()
    assert await kept.key_id(link) is None
    [token] = filter(None, await asyncio.gather(*(kept.use_link(link) for _ in range(8))))
    assert await kept.key_id(token) == OPERATOR
    assert await kept.use_link(await kept.begin("a team's key")) is None
    with later(sign_ins.LINK_LIFETIME_S + 1):
        assert await kept.use_link(stale) is None and await kept.key_id(token)
    with later(sign_ins.LIFETIME_S + 1):
        assert await kept.key_id(token) is None
    assert token not in repr(await database.read("SELECT * FROM sign_ins"))


async def test_a_key_loses_only_its_own_oldest_sign_ins(database, monkeypatch):
    monkeypatch.setattr(sign_ins, "MOST_PER_KEY", 2)
    kept = sign_ins.SignIns(database)
    tokens = [await kept.begin(each) for each in "abbb"]
    assert [await kept.key_id(each) for each in tokens] == ["a", None, "b", "b"]


async def test_a_flood_of_failed_creates_displaces_only_its_own_teams(database):
    kept = failed_creates.FailedCreates(database, Tasks())
    kept.note("quiet", "key", "a\0b", "one reason")
    for number in range(250):
        kept.note("loud", "key", "base", str(number))
        if number % 70 == 0:
            await kept.try_to_save()
    reasons = [each.reason for each in await kept.latest(None)]
    assert reasons == [*map(str, range(249, 149, -1)), "one reason"]
    await kept.forget("loud")
    assert [each.source for each in await kept.latest(None)] == ["a\0b"]
    assert not await kept.latest("loud")
    with later(failed_creates.KEPT_S + 1):
        assert not await kept.latest("quiet")


def test_only_recent_failures_from_the_same_network_count():
    def attempt(address, *, fails=False):
        with contextlib.suppress(KeyError), limit.attempt(address):
            if fails:
                raise KeyError

    limit = throttle.Throttle()
    for number in range(throttle.MAX_FAILURES):
        attempt("2001:db8::1")
        attempt(f"2001:db8::{number}", fails=True)
        attempt("::ffff:192.0.2.1", fails=True)
    for address in ("2001:db8::ffff", "192.0.2.1"):
        with pytest.raises(ApiError, match="too many"):
            attempt(address)
    for address in ("2001:db8:0:1::1", "::ffff:192.0.2.2", "fe80::1%eth0"):
        attempt(address)
    with mock.patch("time.monotonic", return_value=time.monotonic() + throttle.WINDOW_S):
        attempt("192.0.2.1")
