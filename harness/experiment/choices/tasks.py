"""The built-in tasks, and the figure that a run should reach."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from harness.experiment.choices.base import Choice
from harness.experiment.choices.values import Count, Real


class ClassificationTask(Choice):
    """The built-in task of classifying."""

    name: Literal["classification"]


class RegressionTask(Choice):
    """The built-in task of predicting numbers."""

    name: Literal["regression"]


class LanguageModelTask(Choice):
    """The built-in task of predicting a text, in windows of `context` characters."""

    name: Literal["language_model"]
    context: Count = 64


class NoTarget(Choice):
    """No figure that a run should reach."""

    name: Literal["none"]


class Target(Choice):
    """A value that the test loss or a test metric should reach."""

    name: Literal["reach"] = "reach"
    metric: str = Field(description="loss, or the name of one of the task's metrics")
    value: Real = Field(description="the number to reach")

    def columns(self, setting: str) -> dict[str, Any]:
        """Flatten the target into the columns `target`, with the metric, and `target.value`."""
        return {setting: self.metric, f"{setting}.value": self.value}


def target_of(columns: Mapping[str, Any]) -> Target | None:
    """Return the target in a run's columns, which may have it as `target_accuracy`, or None."""
    if columns["target_accuracy"]:
        return Target(metric="accuracy", value=columns["target_accuracy"])
    if columns["target"] == "none":
        return None
    return Target(metric=columns["target"], value=columns["target.value"])
