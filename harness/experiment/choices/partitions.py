"""The ways to give each rank samples of its own."""

from typing import Literal

from pydantic import Field

from harness.experiment.choices.base import Choice
from harness.experiment.choices.values import Count, Real
from impl.data.partitioning import ByLabel, Dirichlet


class NoPartition(Choice):
    """No partition, so the ranks share one order of all samples."""

    name: Literal["none"]


class IIDPartition(Choice):
    """A partition into uniformly random shares."""

    name: Literal["iid"]


class DirichletPartition(Choice):
    """A partition in which each rank draws its mix of the classes."""

    name: Literal["dirichlet"]
    alpha: Real = Field(Dirichlet.alpha, gt=0, description="a number above 0, such as 0.1")


class ByLabelPartition(Choice):
    """A partition in which each rank has a few classes."""

    name: Literal["by_label"]
    classes: Count = ByLabel.classes


PartitionChoice = NoPartition | IIDPartition | DirichletPartition | ByLabelPartition
