"""What the API process needs to know of the operator's settings for the history."""

from typing import NamedTuple


class HistorySettings(NamedTuple):
    days: float
    commands: bool  # Whether the text of commands is kept.


DEFAULT_HISTORY = HistorySettings(7, False)
