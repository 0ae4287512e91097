"""The comparison table on the terminal."""

import math

from rich.console import Console

from harness.report.comparison import Comparison
from harness.report.devices import device_table
from harness.report.table import Table, comparison_table

_GAP = "  "


def print_table(console: Console, comparison: Comparison) -> None:
    width = console.width if console.is_terminal else math.inf  # a log has no right edge
    lines: list[str] = []
    for table in filter(None, (comparison_table(comparison), device_table(comparison))):
        lines += *[""] * bool(lines), *table_lines(table, width), *table.notes, *table.problems
    for line in lines:
        console.print(line, soft_wrap=True)


def table_lines(table: Table, width: float) -> list[str]:
    """Columns that do not fit go on in a further block, which names its rows again."""
    columns = []
    for heading, *texts in zip(table.headings, *table.rows, strict=True):
        size = max(map(len, (heading, *texts)))
        columns.append([text.rjust(size) for text in (heading, "-" * size, *texts)])
    keys, (first, *others) = columns[: table.key_columns], columns[table.key_columns :]
    blocks = [[*keys, first]]
    for column in others:
        if len(_GAP.join(each[0] for each in (*blocks[-1], column))) > width:
            blocks.append([*keys])
        blocks[-1].append(column)
    return [line for block in blocks for line in (*map(_GAP.join, zip(*block, strict=True)), "")]
