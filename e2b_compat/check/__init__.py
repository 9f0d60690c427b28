"""`e2b-compat check`. It uses only the SDK, so it runs against any server, E2B's too."""
