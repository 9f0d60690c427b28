"""Calls from another process or machine. The serving side does not trust the caller."""
