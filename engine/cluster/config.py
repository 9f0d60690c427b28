"""The configuration of a cluster's processes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClusterConfig:
    database: str = field(repr=False)
    object_store: str
    key: bytes = field(repr=False)
    lease_s: float = 120


@dataclass(frozen=True)
class NodeConfig:
    name: str
    address: str  # At which fronts reach it.
    port: int
    durable_pauses: bool = False
    # Further hosts and ports that are closed to guests, where they have private addresses.
    services: tuple[tuple[str, int], ...] = ()
