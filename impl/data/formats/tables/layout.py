"""Inferring the layout of a CSV file from its first lines: the delimiter, titles and header."""

import _csv
import csv
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from impl.data.formats.tables.cells import is_number, is_word
from impl.data.formats.tables.labels import is_label_name
from impl.data.labelled import DataError

DELIMITERS = "\t;|,"  # The comma comes last, since it may be a decimal mark.
_LONG_RUN = 8  # A row of data does not count for this long by chance.
_YEARS = set(map(str, range(1900, 2100)))

Row = list[str]


@dataclass(frozen=True)
class Layout:
    """How a CSV file is laid out."""

    delimiter: str
    start: int  # the number of lines before the first sample, without comments
    header: Row | None
    width: int  # the number of columns, without the empty ones that a spreadsheet leaves last
    samples: list[Row]  # the first few


def find_layout(lines: list[str], file: Path, label: str | int | None) -> Layout:
    """Infer a CSV file's layout from its first `lines` with values. `file` names it in errors."""
    delimiter = find_delimiter(lines, file)
    reader = split(lines, delimiter)
    ends, rows = zip(*((reader.line_num, trimmed(row)) for row in reader), strict=True)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    usual = widths.most_common(1)[0][0]
    top = next(i for i, row in enumerate(rows) if not _is_title(row, usual))
    first, below = rows[top], [row for row in rows[top:] if row != rows[top]]
    if is_header(first, below, label):
        return Layout(delimiter, ends[top], first, len(first), below)
    # Rows whose last values are missing look shorter than they are, but have their delimiters.
    cells = Counter(map(len, split(lines, delimiter))).most_common(1)[0][0]
    width = max(each for each in widths if each <= max(cells, usual))
    return Layout(delimiter, (0, *ends)[top], None, width, [first, *below])


def split(lines: Iterable[str], delimiter: str, strict: bool = False) -> "_csv.Reader":
    """Return a reader that splits `lines` into rows of cells."""
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def trimmed(row: Row) -> Row:
    """Strip the cells of `row`, and drop the empty ones at its end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_delimiter(lines: list[str], file: Path) -> str:
    """Return the delimiter that splits most lines, and makes numbers of most of their text."""
    tables = {
        delimiter: [row for row in map(trimmed, split(lines, delimiter)) if len(row) > 1]
        for delimiter in DELIMITERS
        if any(delimiter in line for line in lines)
    }
    if not (most := max(map(len, tables.values()), default=0)):
        raise DataError(
            file,
            "it is no table of samples. Give rows of a label and features, separated by commas, "
            "semicolons or tabs.",
        )

    def fitness(delimiter: str) -> tuple[bool, int, int]:
        rows = tables[delimiter]
        digits = sum(len(cell) for row in rows for cell in row if is_number(cell))
        return 2 * len(rows) > most, digits, max(Counter(map(len, rows)).values(), default=0)

    return max(tables, key=fitness)


def _is_title(row: Row, width: int) -> bool:
    """Say whether `row` is a line above the table, such as a caption or `sep=;`."""
    filled = list(filter(None, row))
    is_short = len(row) != width and len(filled) <= max(1, width // 2)
    return is_short and not any(map(is_number, filled))


def is_header(row: Row, below: list[Row], label: str | int | None) -> bool:
    """Say whether `row` names the columns, instead of being a sample like those `below` it."""
    columns = list(zip(row, itertools.zip_longest(*below, fillvalue=""), strict=False))
    fresh = [cell for cell, cells in columns if is_word(cell) and cell not in cells]
    if any(is_label_name(cell, label) for cell in fresh if len(cell) > 1):  # "y" may be a yes.
        return True
    above_numbers = [
        cell for cell, cells in columns if sum(map(is_number, cells)) > sum(map(is_word, cells))
    ]
    titles = sum(map(is_word, above_numbers))
    # A word that recurs below marks a sample, in which one word above numbers would be a typo.
    if titles < 2 and any(is_word(cell) and cell in cells for cell, cells in columns):
        return False
    if 2 * titles > len(above_numbers):
        return True
    if any(map(is_number, row)):
        return _counts_columns(row, below) or (is_word(row[0]) and _has_years(row, below))
    return all(map(is_word, row[1:]))


def _counts_columns(row: Row, below: list[Row]) -> bool:
    """Say whether `row` has the 0, 1, 2 that pandas gives to columns without names."""
    numbers = [cell for cell in row[1:] if is_number(cell)]
    runs = ([str(first + i) for i in range(len(numbers))] for first in (0, 1))
    # A short row of data could count by chance, unless all the others have fractions.
    have_fractions = len(below) >= _LONG_RUN and not any(
        all(cell.isdecimal() for cell in each[1:] if is_number(cell)) for each in below
    )
    is_telling = len(numbers) >= _LONG_RUN or not row[0] or have_fractions
    return len(numbers) > 1 and numbers in runs and is_telling


def _has_years(row: Row, below: list[Row]) -> bool:
    """Say whether the numbers in `row`, unlike those `below` it, are several different years."""
    titles, *samples = ([cell for cell in each if is_number(cell)] for each in (row, *below))
    are_years = len(set(titles)) == len(titles) > 1 and _YEARS.issuperset(titles)
    return are_years and not all(map(_YEARS.issuperset, samples))
