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


def median_text(values: "pd.Series[float]", form: str) -> str:
    """An endless value is a missed target."""
    if values.empty:
        return MISSING
    median, missed = values.median(), int(values.eq(math.inf).sum())
    if missed == len(values):
        return "missed"
    misses = f"{missed} of {len(values)} missed"
    return f"{median:{form}}" + f" ({misses})" * bool(missed) if median < math.inf else misses


def range_text(values: "pd.Series[float]", form: str, unit: str = "") -> str:
    """The median, with the range if they differ."""
    if values.empty:
        return MISSING
    low, high = f"{values.min():{form}}", f"{values.max():{form}}"
    return f"{values.median():{form}}{unit}" + f" ({low}-{high})" * (low != high)


def ratio_text(ratios: "pd.Series[float]") -> str:
    return range_text(ratios, ".2f", "x")
