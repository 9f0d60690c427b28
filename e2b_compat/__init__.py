"""Client-side additions to the E2B SDK. Importing this loads no server code."""

from e2b_compat import _moved as _moved
from e2b_compat.shim.calls import (
    EgressDecision,
    async_egress_log,
    async_rollback,
    egress_log,
    rollback,
)
from e2b_compat.shim.discovery import configure, load_ipython_extension

__all__ = [
    "EgressDecision",
    "async_egress_log",
    "async_rollback",
    "configure",
    "egress_log",
    "load_ipython_extension",
    "rollback",
]
