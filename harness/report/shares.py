"""Splitting a speed-up into the share of our engine and the share of our transport.

Torch over our backend lies between the two sides: it has torch's engine and our transport.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from harness.report.pairs import Cell
from harness.report.series import Series


class Shares(NamedTuple):
    """A series of ours, and its reference over each of the two backends."""

    cell: Cell
    ours: Series
    over_ours: Series
    over_gloo: Series

    @property
    def engine(self) -> "pd.Series[float]":
        """How many times as fast as torch we were on the same transport, by seed and repeat."""
        return self.ours.speed_ups(self.over_ours)

    @property
    def transport(self) -> "pd.Series[float]":
        """How many times as fast torch was over our transport as over gloo."""
        return self.over_ours.speed_ups(self.over_gloo)


def shares_in(cells: Iterable[Cell]) -> Iterator[Shares]:
    """Yield the shares of each series on several workers whose reference ran over both backends."""
    for cell in (cell for cell in cells if cell.settings["workers"] > 1):
        for ours in (x for x in cell.ours if not x.is_bridged):  # Those have torch's engine.
            references = cell.references(ours)
            alike = [x for x in references if x.is_plain == references[0].is_plain]
            if len(by_backend := {x.is_over_ours: x for x in alike}) == 2:
                shares = Shares(cell, ours, by_backend[True], by_backend[False])
                if not (shares.engine.empty or shares.transport.empty):
                    yield shares
