"""Makes a node obey `kubectl cordon` and `kubectl drain`.

A drain leaves a DaemonSet's pods alone, so each node keeps a guard: an ordinary pod on its machine.
A drain cordons the machine, evicts the guard and waits for it to go. That tells the node to drain,
and it removes the guard once it is empty. Guards are made from the chart's PodTemplate, which owns
them, so they go when the chart does.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import logging
import os
from typing import Literal, Protocol

from e2b_compat.cluster.kubernetes_api import Api, ApiError, Object

Wish = Literal["open", "cordoned", "draining"]

_POLL_S = 2.0
_LOOKS_PER_SURVEY = 30  # What seldom changes is read less often.
_API_SERVERS = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"
_VERSION = "e2b-compat/guard-version"
# With these, autoscalers close a machine that they are about to drain.
_CLOSING_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
_log = logging.getLogger(__name__)


class Controlled(Protocol):
    outside_wish: Wish
    outside_closed: frozenset[tuple[str, int]]  # Addresses and ports that no guest may reach.

    @property
    def is_empty(self) -> bool:
        """Whether the node is draining, and holds nothing that would be lost."""


def first_wish() -> Wish:
    """In the chart's pods, a node stays closed until Kubernetes has said that it may open."""
    return "cordoned" if os.environ.get("KUBERNETES_GUARD") else "open"


async def follow(node: Controlled) -> None:
    """Keep `node.outside_wish` as Kubernetes has it. Outside the chart's pods, return at once."""
    machine, template = os.environ.get("KUBERNETES_NODE"), os.environ.get("KUBERNETES_GUARD")
    if not machine or not template:
        return
    with contextlib.closing(Api()) as api:
        await _obey(node, api, _Guard(api, machine, template))


async def _obey(node: Controlled, api: Api, guard: "_Guard") -> None:
    failing = False
    for looks in itertools.count():
        try:
            if surveys := failing or looks % _LOOKS_PER_SURVEY == 0:
                node.outside_closed = await _api_servers(api) or node.outside_closed
            wish = await guard.look(anew=surveys)
            if wish and wish != node.outside_wish:
                _log.info("Kubernetes wants this node %s", wish)
                node.outside_wish = wish
            if wish == "open":
                await guard.post()
            elif wish == "draining" and node.is_empty:
                await guard.dismiss()
        except ApiError as error:
            if not failing:
                _log.warning("Cannot follow Kubernetes, so this node stays as it is: %s", error)
            failing = True
        else:
            if failing:
                _log.info("Following Kubernetes again")
            failing = False
        await asyncio.sleep(_POLL_S)


async def _api_servers(api: Api) -> frozenset[tuple[str, int]]:
    """Return their own addresses, which may be public. A pod is only told that of their Service."""
    found = await api.find(_API_SERVERS) or {}
    addresses = [each for server in found.get("endpoints") or [] for each in server["addresses"]]
    ports = [each["port"] for each in found.get("ports") or []]
    return frozenset(itertools.product((each for each in addresses if ":" not in each), ports))


class _Guard:
    def __init__(self, api: Api, machine: str, template: str) -> None:
        self._api, self._machine, self._template_name = api, machine, template
        self._name = f"{template}-{machine}"
        self._pod: Object | None = None
        self._template: Object = {}

    async def look(self, *, anew: bool) -> Wish | None:
        """Return what is wanted of the node, or None if the chart is being uninstalled."""
        # A guard is evicted after its machine is cordoned, and collected after its template is
        # deleted. Reading it first means that the cause of its going is always seen.
        self._pod = await self._api.find(f"pods/{self._name}")
        spec = (await self._api.call("GET", f"/api/v1/nodes/{self._machine}")).get("spec", {})
        if anew or not self._template or not _stays(self._pod):
            template = await self._api.find(f"podtemplates/{self._template_name}")
            if template is None or not _stays(template):
                return None
            self._template = template
        taints = {each["key"] for each in spec.get("taints", [])}
        if not spec.get("unschedulable") and taints.isdisjoint(_CLOSING_TAINTS):
            return "open"
        return "cordoned" if _stays(self._pod) else "draining"

    async def post(self) -> None:
        """Make sure that there is a live guard, of the present template."""
        template = self._template["template"]
        version = hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:16]
        if (
            self._pod
            and _stays(self._pod)
            and self._pod["status"].get("phase") not in ("Failed", "Succeeded")
            and self._pod["metadata"].get("annotations", {}).get(_VERSION) == version
        ):
            return
        await self.dismiss()
        # Without a controller, a drain would refuse to evict the pod unless forced.
        owner = {"apiVersion": "v1", "kind": "PodTemplate", "controller": True}
        owner |= {key: self._template["metadata"][key] for key in ("name", "uid")}
        metadata = template["metadata"] | {
            "name": self._name,
            "ownerReferences": [owner],
            "annotations": template["metadata"].get("annotations", {}) | {_VERSION: version},
        }
        spec = template["spec"] | {"nodeName": self._machine}
        await self._api.call("POST", "pods", {"metadata": metadata, "spec": spec})

    async def dismiss(self) -> None:
        if self._pod:
            # If it was evicted since it was read, this fails, and the next look sees why.
            unchanged = {"resourceVersion": self._pod["metadata"]["resourceVersion"]}
            options = {"gracePeriodSeconds": 0, "preconditions": unchanged}
            await self._api.call("DELETE", f"pods/{self._name}", options)


def _stays(found: Object | None) -> bool:
    return found is not None and "deletionTimestamp" not in found["metadata"]
