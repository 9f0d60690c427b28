"""Calls from another process, over a Unix socket. The serving side does not trust the caller."""
