"""The server's two processes: the root one with the engine, and the one that serves the API."""

from e2b_compat._moved import names_from

__getattr__ = names_from("e2b_compat.server.main", "engine_config", "sandbox_variables", "serve")
