"""The comparison table on the terminal."""

import rich.table
from rich import box
from rich.console import Console

from harness.report.comparison import Comparison
from harness.report.table import comparison_table


def print_table(console: Console, comparison: Comparison) -> None:
    table = comparison_table(comparison)
    natural = _draw(table.headings, table.rows)
    if not console.is_terminal:  # a log has no right edge
        console.width = 1000
    if console.measure(natural, options=console.options.update_width(1000)).maximum > console.width:
        stacked = [
            [text.replace(" / ", "\n").replace(" (", "\n(") for text in r] for r in table.rows
        ]
        console.print(_draw([text.replace(" ", "\n") for text in table.headings], stacked))
    else:
        console.print(natural)
    for line in (*table.notes, *table.problems):
        console.print(line, soft_wrap=True)


def _draw(headings: list[str], rows: list[list[str]]) -> rich.table.Table:
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for heading in headings:
        drawn.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        drawn.add_row(*row)
    return drawn
