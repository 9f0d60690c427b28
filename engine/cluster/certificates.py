"""Mutual TLS between fronts and nodes.

Each role has a CA of its own, so that a node's certificate does not pass for a front's.
"""

import functools
import ssl
import tempfile

from engine.cluster.keyring import Keyring
from engine.util.certificates import issue_certificate, make_ca, public_part

RENEW_AFTER_S = 6 * 3600
_DAYS = 3


class ClusterAuthorities:
    def __init__(self, of_nodes: bytes, of_fronts: bytes) -> None:
        self._of_nodes, self._of_fronts = of_nodes, of_fronts
        self.fronts_ca = public_part(of_fronts)

    @classmethod
    async def load(cls, keyring: Keyring) -> "ClusterAuthorities":
        of_nodes = functools.partial(make_ca, "Cluster nodes")
        of_fronts = functools.partial(make_ca, "Cluster fronts", for_client=True)
        return cls(
            await keyring.get("cluster/nodes.pem", of_nodes),
            await keyring.get("cluster/fronts.pem", of_fronts),
        )

    def for_node(self, node_id: str) -> bytes:
        """Return a new certificate with its key."""
        return issue_certificate(self._of_nodes, node_hostname(node_id), _DAYS)

    def for_front(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=public_part(self._of_nodes))
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(issue_certificate(self._of_fronts, "front.cluster", _DAYS, for_client=True))
            context.load_cert_chain(file.name)
        return context


def node_hostname(node_id: str) -> str:
    """Return the name in a node's certificate. It tells the node from the next at its address."""
    return f"{node_id}.node.cluster"
