"""Delivers lifecycle events to the URLs that teams register."""
