"""Finding the rows of a table that are no samples: remarks and totals."""

import itertools

import numpy as np

from impl.backend import Array
from impl.data.formats.tables.table import Column, Table

_MIN_ROWS = 4  # In a shorter table, a sample could pass for the totals by chance.
_LONG = 20  # In a longer table, a word such as "average" that occurs once is no class.
_SUM_ROUNDING = 0.01  # A sum may be rounded by this share of itself.
_MEAN_ROUNDING = 0.05  # A mean may be rounded by this share of its column's standard deviation.
_TOTAL = r"(^|\s)(sub-?)?totals?\b|^(sum|summe|gesamt)\W*$"
_STATISTIC = r"^(mean|average|avg|median|min|max|count|std)\W*$"


def leave_out_other_rows(table: Table) -> None:
    """Remove the remarks and the totals from `table`, with a warning."""
    if len(table) >= _MIN_ROWS:
        table.leave_out(_remarks(table), "with only a remark")
        table.leave_out(_totals(table), "with totals or means")


def _remarks(table: Table) -> Array:
    """Mark the rows with nothing but one word that is foreign to its column."""
    remarks = np.zeros(len(table), bool)
    if worded := [column for column in table.columns if column.word_counts]:
        is_single = sum(~column.missing for column in table.columns) == 1
        for column in worded:
            for row in np.flatnonzero(is_single & column.words).tolist():
                remarks[row] = _is_new(column, row) or not column.is_text
    return remarks


def _totals(table: Table) -> Array:
    """Mark the rows that sum up others.

    They have a word such as "Total", and either stand at the table's edge or mostly sum the rows
    since the last such word. The first or last row needs no such word, if its numbers prove it.
    """
    totals, last = np.zeros(len(table), bool), len(table) - 1
    for column in (each for each in table.columns if each.word_counts):
        marked = column.matches(f"{_TOTAL}|{_STATISTIC}" if len(table) > _LONG else _TOTAL)
        rows, end = np.flatnonzero(marked).tolist(), len(table) - np.argmin(marked[::-1])
        totals[[row for row in rows if (row == 0 or row >= end) and _is_new(column, row)]] = True
        inner = [row for row in rows if not totals[row]]
        spans = itertools.pairwise([-1, *inner])
        sums = ["sum" in _statistics(table, row, slice(above + 1, row)) for above, row in spans]
        if 2 * sum(sums) > len(sums):
            totals[inner] = True
    if last >= _MIN_ROWS and not totals.any():
        totals[last] = _summarises(table, last, slice(last))
        totals[0] = last > _LONG and _summarises(table, 0, slice(1, None))
    return totals


def _summarises(table: Table, row: int, others: slice) -> bool:
    """Say whether `row` holds the sums or means of the `others`, and no word that they have."""
    texts = [column for column in table.columns if column.word_counts and column.words[row]]
    if not all(_is_new(column, row) for column in texts):
        return False
    found = _statistics(table, row, others)
    if found == {"mean"}:  # A sample may well be near the means, so a word must stand out too.
        return any(2 * (column.distinct - 1) < len(table) for column in texts)
    return found == {"sum"} or (bool(found) and len(table) > _LONG)


def _is_new(column: Column, row: int) -> bool:
    """Say whether the word in `row` occurs nowhere else in its column."""
    return column.word_counts[column.cell(row)] == 1


def _statistics(table: Table, row: int, others: slice) -> set[str]:
    """Return which of "sum" and "mean" the numbers in `row` are of the `others`.

    The set is empty if any number is neither.
    """
    found = set()
    for column in table.columns:
        value, values = column.numbers[row], column.numbers[others].astype(float)
        if np.isnan(value) or not len(values := values[~np.isnan(values)]):
            continue
        is_sum = np.isclose(value, values.sum(), rtol=_SUM_ROUNDING)
        is_mean = np.isclose(value, values.mean(), atol=_MEAN_ROUNDING * values.std())
        if not (is_sum or is_mean):
            return set()
        if np.count_nonzero(values) > 1:
            found.add("sum" if is_sum else "mean")
    return found
