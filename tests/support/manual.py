"""The text of docs/deploy.md, for tests that follow it."""

import re

from tests.support.assets import REPOSITORY


def block(holding):
    """The first code block that holds this text."""
    text = (REPOSITORY / "docs/deploy.md").read_text()
    return next(
        each for each in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL) if holding in each
    )
