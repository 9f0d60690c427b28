"""Many machines that share PostgreSQL and an object store. This module is their public API.

It needs the package's extra `cluster`, so nothing that one machine runs imports it.
"""

from engine.cluster.archive.bucket import ENDPOINT_VARIABLES
from engine.cluster.certificates import RENEW_AFTER_S, ClusterAuthorities
from engine.cluster.config import ClusterConfig, NodeConfig
from engine.cluster.connecting import Cluster, connect, own_address, require_joined
from engine.cluster.front.assembly import Front, open_front
from engine.cluster.front.links import NodeLink
from engine.cluster.front.nodes import Nodes
from engine.cluster.join import finish_joining, joining
from engine.cluster.keyring import Keyring
from engine.cluster.members import Member, Wish
from engine.cluster.node.assembly import Node, open_node
from engine.cluster.node.directory import prepare_directory
from engine.cluster.postgres import Connection, Postgres, lock
from engine.cluster.schema import migrate_records
from engine.cluster.simulation import SimulatedNode, simulate

__all__ = [
    "ENDPOINT_VARIABLES",
    "RENEW_AFTER_S",
    "Cluster",
    "ClusterAuthorities",
    "ClusterConfig",
    "Connection",
    "Front",
    "Keyring",
    "Member",
    "Node",
    "NodeConfig",
    "NodeLink",
    "Nodes",
    "Postgres",
    "SimulatedNode",
    "Wish",
    "connect",
    "finish_joining",
    "joining",
    "lock",
    "migrate_records",
    "open_front",
    "open_node",
    "own_address",
    "prepare_directory",
    "require_joined",
    "simulate",
]
