"""A simulated internet, which records all that reaches it."""
