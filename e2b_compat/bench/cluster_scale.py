"""The row that compares a front's CPU time in a large cluster with that in a small one.

The fronts and databases are real, and the nodes are simulated. Both clusters run throughout.
"""

import collections
import contextlib
import http.client
import json
import queue
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from e2b_compat.bench.cluster_rig import ClusterRig
from e2b_compat.bench.rig import PATIENCE_S, Rig, Timings, kept_alive
from e2b_compat.envd_api.envelopes import envelope
from e2b_compat.settings import Settings, UsageError
from engine import wire


class Size(NamedTuple):
    nodes: int
    running: int


LARGE, SMALL = Size(150, 100_000), Size(2, 100)
RATE = 50  # Calls a second. At this rate, two cores can also carry the database and the nodes.
NOTE = f"its nodes are simulated and start no VM; each front is sent {RATE} calls a second"
_ROUNDS, _SIZING_ROUNDS, _ROUND_S = 5, 3, 4
_CONNECTIONS = 16
_MOVING_S = 1.2  # By then the front has moved the last events into the history.
_CREATE = json.dumps({"templateID": "base", "timeout": 3600}).encode()
_COMMAND = envelope({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "true"]}})


class _Cost(NamedTuple):
    """The CPU time of one round, and its length."""

    front_s: float
    database_s: float
    elapsed_s: float
    calls_s: float  # Until the last reply.


def measure(rig: Rig) -> Timings:
    rig.stop()
    return compare(rig.settings, LARGE, SMALL, _ROUNDS, _SIZING_ROUNDS, RATE * _ROUND_S)


def compare(
    settings: Settings, large: Size, small: Size, rounds: int, sizing_rounds: int, calls: int
) -> Timings:
    with contextlib.ExitStack() as stack:
        sides = [_Side(stack, settings, size, calls) for size in (large, small)]
        for side in sides:
            side.connect(stack)
        # The first round only warms them up.
        turns = [[side.round(side.create) for side in sides] for _ in range(1 + rounds)][1:]
        # In the large cluster, the database's idle work varies by more than all the lives cost.
        life_s = statistics.median(each.database_s for _, each in turns) / calls
        extra = {
            "baseline_database_cpu_for_a_life_ms": life_s * 1000,
            "simulated_nodes": large.nodes,
            "simulated_sandboxes_at_the_end": sides[0].running(),
            "creates_a_second": calls / statistics.median(each.calls_s for each, _ in turns),
            "baseline_creates_a_second": calls / statistics.median(it.calls_s for _, it in turns),
        }
        measured, baseline = ([each[side].front_s / calls for each in turns] for side in (0, 1))
        return Timings(measured, baseline, extra | _sizing(sides[0], sizing_rounds, calls))


def _sizing(side: "_Side", rounds: int, calls: int) -> dict[str, float]:
    """Return what each call costs beyond the idle cluster's work. Kills and creates cancel out."""

    def idle(clock: Callable[[_Cost], float]) -> float:
        return sum(map(clock, costs["idle"])) / sum(each.elapsed_s for each in costs["idle"])

    def for_each_ms(name: str) -> float:
        beyond = (each.front_s - idle(front) * each.elapsed_s for each in costs[name])
        return statistics.mean(beyond) / calls * 1000

    def front(cost: _Cost) -> float:
        return cost.front_s

    def database(cost: _Cost) -> float:
        return cost.database_s

    side.round(side.command)  # It opens the front's connections for traffic.
    works = {"kill": side.kill, "idle": None, "create": side.create, "command": side.command}
    costs = collections.defaultdict[str, list[_Cost]](list)
    for _ in range(rounds):
        for name, work in works.items():
            costs[name].append(side.round(work))
    return {
        **{f"front_cpu_for_a_{name}_ms": for_each_ms(name) for name in works if works[name]},
        "front_idle_cpu_ms_a_second": idle(front) * 1000,
        "database_idle_cpu_ms_a_second": idle(database) * 1000,
    }


class _Side:
    """One of the two clusters, and kept-alive connections to its front."""

    def __init__(
        self, stack: contextlib.ExitStack, settings: Settings, size: Size, calls: int
    ) -> None:
        home = f"{settings.data_path}-{size.nodes}-nodes"
        self._rig = stack.enter_context(ClusterRig(replace(settings, data_dir=home)))
        self._rig.open()
        self._rig.start("nodes", "e2b_compat.bench.simulated_nodes", *map(str, size))
        self._size, self._calls = size, calls
        self._idle = queue.SimpleQueue[http.client.HTTPConnection]()
        self._newest = collections.deque[str](maxlen=calls)

    def connect(self, stack: contextlib.ExitStack) -> None:
        self._rig.await_nodes(self._size.nodes)
        for _ in range(_CONNECTIONS):
            connection = stack.enter_context(kept_alive(self._rig.client))
            connection.sock.settimeout(PATIENCE_S)
            # A head and a body are two writes, and the second must not wait for an acknowledgement.
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.request("GET", "/health")  # Or the front would soon close it.
            connection.getresponse().read()
            self._idle.put(connection)
        self._threads = stack.enter_context(ThreadPoolExecutor(_CONNECTIONS))

    def round(self, work: Callable[[int], None] | None) -> _Cost:
        """Begin the calls at a fixed rate, whether or not the earlier ones have been answered."""
        front_s, database_s = self._rig.cpu_seconds(), self._rig.database.cpu_seconds()
        began, calls = time.perf_counter(), []
        for number in range(self._calls):
            time.sleep(max(0, began + (number + 1) / RATE - time.perf_counter()))
            if work:
                calls.append(self._threads.submit(work, number))
        for call in calls:
            call.result()
        calls_s = time.perf_counter() - began
        time.sleep(_MOVING_S)
        return _Cost(
            self._rig.cpu_seconds() - front_s,
            self._rig.database.cpu_seconds() - database_s,
            time.perf_counter() - began,
            calls_s,
        )

    def running(self) -> int:
        return sum(each["sandboxes"] for each in self._rig.nodes())

    def create(self, _number: int) -> None:
        reply = self._request("POST", "/sandboxes", _CREATE, {"X-API-Key": self._key})
        self._newest.append(json.loads(reply)["sandboxID"])

    def kill(self, number: int) -> None:
        path = f"/sandboxes/{self._newest[number]}"
        self._request("DELETE", path, None, {"X-API-Key": self._key})

    def command(self, number: int) -> None:
        host = f"{wire.PORT}-{self._newest[number]}.{self._rig.client.domain}"
        headers = {"Host": host, "Content-Type": "application/connect+json"}
        self._request("POST", "/process.Process/Start", _COMMAND, headers)

    @property
    def _key(self) -> str:
        return self._rig.client.api_key

    def _request(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> bytes:
        connection = self._idle.get()
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            reply = response.read()
        finally:
            self._idle.put(connection)
        if response.status >= 300:
            raise UsageError(f"the benchmark's front answered {response.status}: {reply[:300]!r}")
        return reply
