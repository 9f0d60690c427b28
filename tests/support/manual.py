"""The text of the manual, for tests that follow it."""

import re

from tests.support.assets import REPOSITORY


def block(holding, page="deploy.md"):
    """The first code block that holds this text."""
    text = (REPOSITORY / "docs" / page).read_text()
    return next(
        each for each in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL) if holding in each
    )
