"""The REST API at `api.<domain>`."""
