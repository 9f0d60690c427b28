"""Client-side additions to the E2B SDK. Importing this loads no server code."""

from e2b_compat.shim import async_rollback, rollback

__all__ = ["async_rollback", "rollback"]
