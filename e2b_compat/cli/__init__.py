"""The `e2b-compat` command."""
