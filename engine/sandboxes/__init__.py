"""Sandboxes: their lifecycle, their teams' limits, and their recovery after a restart."""
