"""The build steps that handle users' archives. They run as root, in the build's VM."""

import sys


class Failed(Exception):
    """A task has failed. The message is shown to the user."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
