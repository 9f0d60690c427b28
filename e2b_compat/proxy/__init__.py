"""Carries HTTP and WebSockets to the ports of a guest."""
