"""What a cluster's fronts ask of its nodes.

Fronts and nodes of adjacent releases work together. So a method may be added, but may be called
only from the release after that, and the same goes for a parameter.
"""

from typing import Protocol

from engine.api import EngineApi

LINK_PATH = "/link"  # A GET of it turns the connection into one that carries these calls.


class NodeApi(EngineApi, Protocol):
    """A call about a sandbox that the node cannot claim raises `Elsewhere`, having done nothing."""

    async def runs(self, sandbox_id: str) -> bool:
        """Say whether the sandbox has a VM here. This needs no database."""

    async def take_over(self, sandbox_id: str) -> None:
        """Run a sandbox that a draining node has let go of, unless it runs already."""

    async def upload(self, checkpoint_id: str) -> None:
        """Return once a checkpoint that was saved here is in the object store."""

    async def catch_up(self) -> None:
        """Return once the latest secrets and limits are in force."""

    async def flush_history(self, sandbox_id: str) -> None: ...
