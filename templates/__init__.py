"""Recipes of the built-in templates, as data."""
