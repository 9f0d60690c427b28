"""The operator's routes for nodes, and the nodes' metrics."""

from collections.abc import Iterator

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from e2b_compat.control.call import Call
from e2b_compat.control.routes import Handler
from e2b_compat.http.bodies import JsonResponse
from engine.cluster import Member, Nodes, Wish

_MIB = 2**20


class NodeChange(msgspec.Struct, forbid_unknown_fields=True):
    wish: Wish


def node_routes(nodes: Nodes) -> list[tuple[str, str, Handler]]:
    async def list_nodes(_call: Call) -> Response:
        return JsonResponse(list(map(_view, await nodes.current())))

    async def change(call: Call) -> Response:
        changed = await nodes.set_wish(call.path_parameter("node"), call.body(NodeChange).wish)
        return JsonResponse(list(map(_view, changed)))

    async def remove(call: Call) -> Response:
        await nodes.remove(call.path_parameter("node"))
        return Response(status_code=204)

    return [
        ("GET", "/operator/nodes", list_nodes),
        ("PATCH", "/operator/nodes/{node}", change),
        ("DELETE", "/operator/nodes/{node}", remove),
    ]


def _view(member: Member) -> dict[str, object]:
    report = member.report
    return {
        "name": member.name,
        "id": member.id,
        "state": member.state,
        "sandboxes": report.sandboxes if member.lease is not None else 0,
        "load": round(report.load, 3),
        "free_memory_mib": report.free_memory_mib,
        "free_disk_mib": report.free_disk_mib,
        "pending_uploads": report.pending_uploads,
        "address": member.address,
        "platform": report.platform,
        "silent_s": round(member.silent_s, 1),
    }


class NodeMetrics(Collector):
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(
                f"e2b_compat_node_{name}", text, labels=("node", "id", *labels)
            )

        state = gauge("state", "1 for the state that the node is in", "state")
        sandboxes = gauge("sandboxes", "Sandboxes that run on the node")
        load = gauge("load", "How full the node is, from 0 to 1")
        free = gauge("free_disk_bytes", "Free space in the node's store")
        uploads = gauge("pending_uploads", "Paused sandboxes that only this node has")
        for member in self._nodes.last_known():
            names, report = [member.name, member.id], member.report
            state.add_metric([*names, member.state], 1)
            if member.lease is not None:
                sandboxes.add_metric(names, report.sandboxes)
                load.add_metric(names, report.load)
                free.add_metric(names, report.free_disk_mib * _MIB)
                uploads.add_metric(names, report.pending_uploads)
        yield from (state, sandboxes, load, free, uploads)
