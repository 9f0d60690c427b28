"""Rows that compare a front and a node with one machine. One run measures both."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from e2b import Sandbox
from msgspec.structs import replace

from e2b_compat.bench.cluster_rig import ClusterRig
from e2b_compat.bench.lifecycle import CREATES, SETTLE_S
from e2b_compat.bench.rig import Rig, Timings, timed
from e2b_compat.client_file import ClientFile
from e2b_compat.server.launcher import await_templates
from e2b_compat.server.tls import LEAF_NAME
from e2b_compat.settings import UsageError

_COMMANDS, _WARM_UPS = 120, 3


def create(rig: Rig) -> Timings:
    return _measure(rig)[0]


def command(rig: Rig) -> Timings:
    return _measure(rig)[1]


@functools.cache
def _measure(rig: Rig) -> tuple[Timings, Timings]:
    def new(client: ClientFile) -> Sandbox:
        return rig.create(domain=client.domain, api_key=client.api_key)

    def time_create(client: ClientFile) -> float:
        time.sleep(SETTLE_S)
        began = time.perf_counter()
        with new(client):
            return time.perf_counter() - began

    def time_command(client: ClientFile) -> float:
        return timed(lambda: sandboxes[client].commands.run("true"))

    rig.serve(pool_size=0)
    with _front_and_node(rig) as front:
        creates = _in_turns(front, rig.client, time_create, CREATES)
        with new(front) as far, new(rig.client) as near:
            sandboxes = {front: far, rig.client: near}
            return creates, _in_turns(front, rig.client, time_command, _COMMANDS)


def _in_turns(
    front: ClientFile, machine: ClientFile, sample: Callable[[ClientFile], float], count: int
) -> Timings:
    pairs = [(sample(front), sample(machine)) for _ in range(_WARM_UPS + count)][_WARM_UPS:]
    return Timings([each for each, _ in pairs], [each for _, each in pairs])


@contextlib.contextmanager
def _front_and_node(rig: Rig) -> Iterator[ClientFile]:
    # The SDK reads its trust once, so the front has the machine's certificate.
    certificate = str(rig.config.data_dir / "tls" / LEAF_NAME)
    settings = replace(
        rig.settings,
        data_dir=f"{rig.config.data_dir}c",
        pool_size=0,
        templates=["base"],
        tls_cert=certificate,
        tls_key=certificate,
    )
    with ClusterRig(settings) as cluster:
        cluster.open()
        cluster.start("node", "e2b_compat", "node")
        cluster.await_nodes(1)
        cluster.callback(_kill_all, cluster.client)
        await_templates(cluster.client, settings.templates)
        yield cluster.client


def _kill_all(client: ClientFile) -> None:
    """A node that stops leaves its VMs running, such as those of an interrupted run."""
    with contextlib.suppress(UsageError):
        for each in client.get("/v2/sandboxes"):
            client.call("DELETE", f"/sandboxes/{each['sandboxID']}")
