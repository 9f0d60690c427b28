"""What a node needs to know of the rest of its cluster."""

import asyncio
import collections

from engine.cluster.config import NodeConfig
from engine.cluster.connecting import Cluster, database_address
from engine.cluster.members import Member, read_members
from engine.egress.floor import reserved
from engine.egress.site import resolve_on_host
from engine.host import hardware
from engine.store.manifest import KERNEL, RUNTIME, Platform
from engine.vm.drivers.selection import Backend
from engine.vm.images.cache import content_key


class Peers:
    def __init__(self, cluster: Cluster, node: NodeConfig, node_id: str) -> None:
        self._database, self._node, self._node_id = cluster.database, node, node_id
        self._database_address = database_address(cluster.config.database)
        self._resolved: dict[str, list[str]] = {}
        self.others: list[Member] = []
        self.closed: frozenset[tuple[str, int]] = frozenset()  # No guest may reach these.

    async def survey(self) -> None:
        members = await read_members(self._database)
        self.others = [each for each in members if each.id != self._node_id]
        fronts = await self._database.rows("SELECT address, port FROM fronts")
        closed = {(each.address, each.port) for each in members} | {(a, p) for a, p in fronts}
        host, port = self._database_address
        closed |= {(address, port) for address in await self._resolve(host)}
        for host, port in self._node.services:
            # A public address may be shared with strangers, as those of Amazon's S3 are.
            closed |= {(each, port) for each in await self._resolve(host) if reserved.match(each)}
        self.closed = frozenset(each for each in closed if ":" not in each[0])  # Guests lack IPv6.

    def takers(self, platform: str) -> list[Member]:
        """Return the nodes that could go on with this node's sandboxes."""
        takers = (each for each in self.others if each.is_heard and each.takes_new)
        return [each for each in takers if each.report.platform == platform]

    def fingerprints(self) -> set[str]:
        return {each.report.fingerprint for each in self.others}

    def written_mib(self) -> dict[str, int]:
        reports = (each.report for each in self.others if each.lease is not None)
        return sum(
            (collections.Counter(each.written_mib) for each in reports), collections.Counter()
        )

    async def _resolve(self, host: str) -> list[str]:
        found = await asyncio.to_thread(resolve_on_host, host)
        self._resolved[host] = found or self._resolved.get(host, [])
        return self._resolved[host]


def platform_key(platform: Platform) -> str:
    """Return what two nodes must share for memory that one has saved to resume on the other."""
    series = ".".join(platform.host_kernel.split(".")[:2])
    processor = content_key(platform.architecture, platform.cpu, hardware.cpu_flags())
    return f"{platform.vmm}-linux-{series}-cpu-{processor[:8]}"


def shared_fingerprint(backend: Backend, own_kernel: bool) -> str:
    """Return what two nodes must share to use the same booted templates. This call blocks.

    Each node builds its guests' parts itself, and gets other bytes. So this goes by their recipe.
    """
    kernel = backend.parts[KERNEL].read_bytes() if own_kernel else b""
    recipe = backend.parts[RUNTIME].parent.name
    return content_key(platform_key(backend.platform), str(backend), recipe, kernel)
