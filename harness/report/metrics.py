"""How the report names and prints a task's metrics. Accuracy is shown in percent."""

import math
from typing import NamedTuple

import pandas as pd

from harness.experiment.choices.tasks import Target
from harness.report.table import range_text

_DIGITS = 4  # significant digits of a metric other than accuracy


class Metric(NamedTuple):
    """A figure that a task measures on the test part, such as accuracy or the loss."""

    name: str
    better: str | None = None  # "higher", "lower", or None if that is not known

    @property
    def column(self) -> str:
        """Its column in runs.csv and evaluations.csv."""
        return f"test_{self.name}"

    @property
    def unit(self) -> str:
        """The sign that follows a value, if any."""
        return "%" * (self.name == "accuracy")

    @property
    def scale(self) -> int:
        """The factor from a stored value to one that is shown."""
        return 100 if self.unit else 1

    @property
    def phrase(self) -> str:
        """Its name in a sentence, such as "test accuracy"."""
        return f"test {'RMSE' if self.name == 'rmse' else self.name}"

    @property
    def heading(self) -> str:
        """The heading of its column in a table."""
        return "accuracy %" if self.unit else self.phrase

    @property
    def axis_label(self) -> str:
        """Its name on the axis of a plot."""
        return ", ".join(filter(None, (self.phrase, self.unit)))

    def text(self, values: "pd.Series[float]", *, with_unit: bool = False) -> str:
        """Format the median and the range of stored values, such as "97.12 (97.01-97.30)"."""
        form = ".2f" if self.unit else _fixed_form(values.abs().median())
        return range_text(values * self.scale, form, self.unit * with_unit)


LOSS = Metric("loss", "lower")


def target_text(target: Target) -> str:
    """Describe a target, as in "a test accuracy of 95%"."""
    metric = Metric(target.metric)
    return f"a {metric.phrase} of {target.value * metric.scale:g}{metric.unit}"


def _fixed_form(size: float) -> str:
    """Return a format that gives numbers of about this size their digits, without an exponent.

    Only sizes that would then be too long to read get an exponent.
    """
    if not 1e-4 <= size < 1e9:
        return f".{_DIGITS}g"
    return f".{max(0, _DIGITS - 1 - math.floor(math.log10(size)))}f"
