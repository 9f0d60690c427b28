"""Prints rows as a text table, or as CSV."""

import csv
import sys
from collections.abc import Mapping, Sequence
from typing import TextIO

USAGE_COLUMNS = ("period", "team", "sandbox_hours", "vcpu_hours", "memory_gib_hours")


def print_table(rows: Sequence[Mapping[str, object]], file: TextIO | None = None) -> None:
    if not rows:
        print("None", file=file)
        return
    lines = [[name.replace("_", " ").upper() for name in rows[0]]]
    lines += [[_cell(value) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), file=file)


def print_csv(
    columns: Sequence[str], rows: Sequence[Mapping[str, object]], file: TextIO | None = None
) -> None:
    writer = csv.writer(file or sys.stdout)
    writer.writerow(columns)
    writer.writerows([_csv_cell(row[name]) for name in columns] for row in rows)


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet takes these for the start of a formula, unless an apostrophe comes first.
    text = _cell(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    # The text may come from a user, so escape control characters.
    return text if text.isprintable() else ascii(text)[1:-1]
