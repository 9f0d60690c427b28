"""The steps of a template's build that handle users' archives. Run as root, in the build's VM."""

import sys


class Failed(Exception):
    """Its message is shown to the user."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
