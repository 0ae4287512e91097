"""Choosing each series' best value of the tuned axes.

Only the final validation loss decides. The test part has no say, so its figures stay unbiased.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from harness.experiment.labels import label
from harness.report.series import Series, group_by
from impl.arguments import is_number


@dataclass(frozen=True, eq=False)
class Tuning:
    """Series that differ only in the tuned axes, of which the report keeps one."""

    axes: list[str]
    candidates: list[Series]

    @cached_property
    def kept(self) -> Series:
        """The candidate with the least median validation loss, and the first among equals."""
        return min(self.candidates, key=lambda series: validation_losses(series).median())

    @property
    def has_choice(self) -> bool:
        """Whether most runs of some candidate finished. If not, `kept` is just the first."""
        return bool(validation_losses(self.kept).median() < math.inf)

    @property
    def choice(self) -> str:
        """The kept values, such as "optimizer.lr=0.1"."""
        return label(self.kept.settings, self.axes)

    def edges(self) -> Iterator[tuple[str, str]]:
        """Yield each axis whose kept number is at an end of its grid, with "lowest" or "highest".

        The grid is that of the candidates that share the kept one's other choices, since each
        optimiser may have its own rates. Zero is no edge, as no setting can go below it.
        """
        kept = self.kept.settings
        numeric = [axis for axis in self.axes if is_number(kept[axis])]
        others = [axis for axis in self.axes if axis not in numeric]
        alike = [x for x in self.candidates if label(x.settings, others) == label(kept, others)]
        for axis in numeric if self.has_choice else ():
            grid = set(filter(is_number, (series.settings[axis] for series in alike)))
            if len(grid) > 1 and kept[axis] != 0 and kept[axis] in (min(grid), max(grid)):
                yield axis, "lowest" if kept[axis] == min(grid) else "highest"


def tune(series: Sequence[Series], axes: list[str]) -> list[Tuning]:
    """Collect the series that differ only in `axes`. Those that have none of them are left out."""
    groups = group_by(series, lambda each: each.key_without(*axes)).values()
    return [Tuning(axes, alike) for alike in groups if any(label(x.settings, axes) for x in alike)]


def validation_losses(series: Series) -> "pd.Series[float]":
    """Return each run's final validation loss, which is infinite if the run did not finish."""
    losses = series.runs["validation_loss"].astype(float)
    return losses.where(series.runs["status"] == "ok").fillna(math.inf)


def across_links(tunings: Sequence[Tuning]) -> list[Tuning]:
    """Let the first link stand for the others, unless they differ in a choice or in failures."""

    def outcome(tuning: Tuning) -> tuple[str, ...]:
        return tuning.choice, *(series.failures for series in tuning.candidates)

    by_link = group_by(tunings, lambda x: x.kept.key_without("link", *x.axes)).values()
    if any(len(set(map(outcome, alike))) > 1 for alike in by_link):
        return list(tunings)
    return [alike[0] for alike in by_link]
