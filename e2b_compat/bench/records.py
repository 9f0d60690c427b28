"""Rows that compare a server that has 100,000 paused sandboxes with one that has 1,000.

One run measures all six. The server takes turns on two databases, and starts afresh at each turn.
"""

import collections
import contextlib
import functools
import json
import secrets
import shutil
import statistics
import time
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import engine
from e2b_compat.bench.rig import Rig, Timings, cpu_for_each, timed

MANY, FEW = 100_000, 1000
ROUNDS = 5
_TEAM = "crowded"
_REQUESTS, _CREATES = 40, 4
_FILTERS = {"state": "state=running", "metadata": "metadata=app%3Dbench%26number%3D7"}
_CONSOLE_VIEWS = ("state=live", "state=all&q=number%3D7")
_QUIET_S, _QUIET_SHARE = 0.3, 0.1
_Figures = dict[str, list[float]]


def memory(rig: Rig) -> Timings:
    return _row(rig, "memory")


def start(rig: Rig) -> Timings:
    return _row(rig, "start", "cpu_until_quiet")


def filtered_list(rig: Rig) -> Timings:
    return _row(rig, "filter", *(f"by_{name}" for name in _FILTERS))


def metrics(rig: Rig) -> Timings:
    return _row(rig, "metrics")


def console_list(rig: Rig) -> Timings:
    return _row(rig, "console")


def create(rig: Rig) -> Timings:
    return _row(rig, "create")


def _row(rig: Rig, name: str, *details: str) -> Timings:
    figures = _measure(rig)
    extra = {
        f"{detail}_at_{count}_ms": statistics.median(figures[count][detail]) * 1000
        for detail in details
        for count in (MANY, FEW)
    }
    return Timings(figures[MANY][name], figures[FEW][name], extra)


@functools.cache
def _measure(rig: Rig) -> dict[int, _Figures]:
    rig.serve(pool_size=0)
    limits = {"name": _TEAM, "max_sandboxes": 100, "max_disk_mib": 2**30}
    rig.client.call("POST", "/operator/teams", rig.client.operator_key, limits)
    rig.stop()
    figures: dict[int, _Figures] = {each: collections.defaultdict(list) for each in (MANY, FEW)}
    for count in figures:
        shutil.copy(_database(rig), _database(rig, count))
        with _using_database(rig, count):
            checkpoints = [secrets.token_hex(10) for _ in range(count)]
            rig.runner.run(
                engine.add_paused_records(rig.config.data_dir, _TEAM, count, checkpoints)
            )
            rig.serve(pool_size=0)
            _create_and_kill(rig)  # The first one waits until every checkpoint has been charged.
    for _ in range(ROUNDS):
        for count in figures:
            with _using_database(rig, count):
                for name, value in _one_turn(rig).items():
                    figures[count][name].append(value)
    return figures


def _one_turn(rig: Rig) -> dict[str, float]:
    def cpu_for(work: Callable[[], object], count: int) -> float:
        work()
        return cpu_for_each(rig.cpu_seconds, work, count)

    def request(path: str, headers: dict[str, str]) -> None:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        assert response.read() and response.status == 200

    found = {"start": timed(lambda: rig.serve(pool_size=0))}
    _await_quiet(rig)
    found["cpu_until_quiet"] = rig.cpu_seconds()
    token = rig.client.get("/operator/metrics-key", rig.client.operator_key)["key"]
    with rig.create(api_key=rig.client.key_for(_TEAM)), rig.connection() as connection:
        team = {"X-API-Key": rig.client.key_for(_TEAM)}
        for name, query in _FILTERS.items():
            listing = functools.partial(request, f"/v2/sandboxes?{query}", team)
            found[f"by_{name}"] = cpu_for(listing, _REQUESTS)
        found["filter"] = sum(found[f"by_{name}"] for name in _FILTERS)
        scraping = functools.partial(request, "/metrics", {"Authorization": f"Bearer {token}"})
        found["metrics"] = cpu_for(scraping, _REQUESTS)
        browser = _sign_in(rig, connection)
        views = (f"/api/console/sandboxes?{query}" for query in _CONSOLE_VIEWS)
        looks = (functools.partial(request, path, browser) for path in views)
        found["console"] = sum(cpu_for(look, _REQUESTS) for look in looks)
    found["create"] = cpu_for(lambda: _create_and_kill(rig), _CREATES)
    found["memory"] = rig.resident_mib()
    return found


def _sign_in(rig: Rig, connection: HTTPConnection) -> dict[str, str]:
    """Return the headers of the operator's browser."""
    link = rig.client.call("POST", "/operator/console-links", rig.client.operator_key)[0]["url"]
    host, token = urlsplit(link).netloc, urlsplit(link).fragment
    headers = {"Host": host, "Origin": f"https://{host}"}
    connection.request("POST", "/api/session", json.dumps({"link": token}), headers)
    with connection.getresponse() as response:
        response.read()
        return headers | {"Cookie": response.headers["set-cookie"].partition(";")[0]}


def _create_and_kill(rig: Rig) -> None:
    rig.create(api_key=rig.client.key_for(_TEAM)).kill()


def _await_quiet(rig: Rig) -> None:
    """Wait for the end of the check of the database, which goes on after the start."""
    before = 0.0
    while (used := rig.cpu_seconds()) - before > _QUIET_S * _QUIET_SHARE:
        before = used
        time.sleep(_QUIET_S)


def _database(rig: Rig, name: object = "sandboxes") -> Path:
    return rig.config.data_dir / f"{name}.db"


def _using_database(rig: Rig, count: int) -> contextlib.AbstractContextManager[None]:
    return rig.replacing(_database(rig).name, _database(rig, count).name)
