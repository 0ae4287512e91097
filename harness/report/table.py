"""A table of texts, the same in the terminal, in Markdown and in HTML; and figures as texts."""

import math
from dataclasses import dataclass

import pandas as pd

MISSING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    key_columns: int  # how many of the first columns name the row
    rows: list[list[str]]
    notes: list[str]  # how to read it


def setting_text(value: object) -> str:
    return MISSING if value is None or value == "" else str(value)


def number_text(value: float, form: str) -> str:
    """With two significant digits at least."""
    text = format(value, form)
    return f"{value:#.2g}" if 0 < value < 1 and len(text.lstrip("0.")) < 2 else text


def median_text(values: "pd.Series[float]", form: str) -> str:
    """An endless value is a missed target."""
    if values.empty:
        return MISSING
    median, missed = values.median(), int(values.eq(math.inf).sum())
    if missed == len(values):
        return "missed"
    misses = f"{missed} of {len(values)} missed"
    if median == math.inf:
        return misses
    return number_text(median, form) + f" ({misses})" * bool(missed)


def range_text(values: "pd.Series[float]", form: str, unit: str = "") -> str:
    """The median, with the range if they differ."""
    if values.empty:
        return MISSING
    low, median, high = (number_text(x, form) for x in values.quantile([0, 0.5, 1]))
    return median + unit + f" ({low}-{high})" * (low != high)


def ratio_text(ratios: "pd.Series[float]") -> str:
    return range_text(ratios, ".2f", "x")
