"""Prints rows as a text table."""

from collections.abc import Mapping, Sequence
from typing import TextIO


def print_table(rows: Sequence[Mapping[str, object]], file: TextIO | None = None) -> None:
    if not rows:
        print("None", file=file)
        return
    lines = [[name.replace("_", " ").upper() for name in rows[0]]]
    lines += [[_cell(value) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), file=file)


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    # The text may come from a user, so escape control characters.
    return text if text.isprintable() else ascii(text)[1:-1]
