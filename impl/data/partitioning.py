"""Ways to give each rank its own samples, for studies of local SGD and federated averaging.

Every rank gets as many samples as it would take from a shared order. So all ranks take equally
many steps, and differ only in which samples they see.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from impl.arguments import check_int, is_number
from impl.backend import Array

_FITTING_ROUNDS = 200
_LEAST_SHARE = 1e-30  # Fitting cannot scale a share of zero.


class Partition(ABC):
    """The base class of `IID`, `Dirichlet` and `ByLabel`, and the type of the argument `partition`.

    Attributes:
        needs_labels: Whether the samples' classes decide where they go.

    Examples:
        >>> import numpy as np
        >>> labels, sizes = np.array([0, 1, 0, 1]), np.array([2, 2])
        >>> shares = impl.data.ByLabel(1).split(labels, sizes, np.random.default_rng(0))
        >>> sorted(labels[share].tolist() for share in shares)
        [[0, 0], [1, 1]]
    """

    needs_labels = True

    @abstractmethod
    def split(self, labels: Array, sizes: Array, random: np.random.Generator) -> list[Array]:
        """Return the indices of each rank's samples. Every sample goes to exactly one rank.

        Args:
            labels: The class of each sample, as a number from 0.
            sizes: How many samples each rank must get.
            random: The source of all random draws, which is the same on every rank.
        """

    def check(self, classes: int, ranks: int) -> None:  # noqa: B027
        """Raise ValueError if this partition cannot be made for that many classes and ranks."""


@dataclass(frozen=True)
class IID(Partition):
    """The partition "iid", in which each rank keeps a uniformly random share of the samples.

    Examples:
        >>> impl.data.IID().needs_labels
        False
    """

    needs_labels = False

    def split(self, labels: Array, sizes: Array, random: np.random.Generator) -> list[Array]:
        """Cut a random order of the samples into shares."""
        return _cut(random.permutation(len(labels)), sizes)


@dataclass(frozen=True)
class Dirichlet(Partition):
    """The partition "dirichlet", in which each rank draws its own mix of the classes.

    The mixes come from a symmetric Dirichlet distribution. They are then scaled until they use
    every sample exactly once, which with few ranks spreads each over more classes than it drew.

    Args:
        alpha: The concentration of each class. At 0.1 a rank sees few classes, and at 100 the
            partition is nearly `IID`.

    Examples:
        >>> impl.data.Dirichlet(alpha=0.1)
        Dirichlet(alpha=0.1)
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not (is_number(self.alpha) and 0 < self.alpha < math.inf):
            raise ValueError(f"alpha must be a number above 0, got {self.alpha!r}")

    def split(self, labels: Array, sizes: Array, random: np.random.Generator) -> list[Array]:
        """Draw each rank's mix, and fit it to the sizes of the ranks and of the classes."""
        totals = np.bincount(labels)
        wanted = random.dirichlet(np.full(len(totals), self.alpha), len(sizes)) + _LEAST_SHARE
        for _ in range(_FITTING_ROUNDS):  # This is iterative proportional fitting.
            wanted *= sizes[:, None] / wanted.sum(1, keepdims=True).clip(_LEAST_SHARE)
            wanted *= totals / wanted.sum(0).clip(_LEAST_SHARE)
        wanted *= (sizes / wanted.sum(1).clip(_LEAST_SHARE)).clip(max=1)[:, None]
        counts = wanted.astype(int)  # by rank and class, rounded down
        # The owners of each class's samples, with -1 for those that the rounding has left over.
        by_class = np.vstack([totals - counts.sum(0), counts]).T
        ranks = np.arange(len(sizes))
        owners = np.tile(np.arange(-1, len(sizes)), len(totals)).repeat(by_class.ravel())
        owners[owners < 0] = ranks.repeat(sizes - counts.sum(1))
        return _cut(_sorted_by(labels, random)[np.argsort(owners, kind="stable")], sizes)


@dataclass(frozen=True)
class ByLabel(Partition):
    """The partition "by_label", in which each rank gets a few runs of the samples sorted by class.

    If the classes differ in size, a run may reach into the next class.

    Args:
        classes: The number of runs that a rank gets.

    Examples:
        >>> impl.data.ByLabel(classes=2).check(classes=10, ranks=4)
        Traceback (most recent call last):
        ValueError: 4 ranks with 2 classes each cannot hold all 10. Give classes of 3 or more
    """

    classes: int = 2

    def __post_init__(self) -> None:
        check_int("classes", self.classes)

    def split(self, labels: Array, sizes: Array, random: np.random.Generator) -> list[Array]:
        """Deal the runs out in rounds, so that a rank's runs lie in different classes."""
        owners = []
        for run in range(min(self.classes, int(sizes.max()))):
            ranks = random.permutation(len(sizes))
            owners.append(ranks.repeat((sizes[ranks] + self.classes - 1 - run) // self.classes))
        by_owner = np.argsort(np.concatenate(owners), kind="stable")
        return _cut(_sorted_by(labels, random)[by_owner], sizes)

    def check(self, classes: int, ranks: int) -> None:
        """Raise ValueError if the ranks would need more classes each than were asked for."""
        if ranks * self.classes < classes:
            raise ValueError(
                f"{ranks} rank{'s' * (ranks > 1)} with {self.classes} classes each cannot hold all "
                f"{classes}. Give classes of {-(-classes // ranks)} or more"
            )


BY_NAME: dict[str, type[Partition]] = {"iid": IID, "dirichlet": Dirichlet, "by_label": ByLabel}


def resolve_partition(partition: object) -> Partition | None:
    """Return the partition that a name or an instance stands for, or None for no partition."""
    if partition in (None, "none") or isinstance(partition, Partition):
        return partition if isinstance(partition, Partition) else None
    if not (isinstance(partition, str) and partition in BY_NAME):
        raise ValueError(
            f"partition must be {', '.join(map(repr, BY_NAME))} or an instance such as "
            f"Dirichlet(0.1), not {partition!r}"
        )
    return BY_NAME[partition]()


def class_numbers(targets: Array) -> Array:
    """Return the classes in `targets` as numbers from 0, or raise ValueError if they are none."""
    if targets.size != len(targets) or np.any(targets.astype(float) % 1):
        raise ValueError(
            "this partition needs one class for each sample, but the targets are "
            f"{targets.dtype} of shape {targets.shape}. Use the partition iid"
        )
    return np.unique(targets.ravel(), return_inverse=True)[1]


def _sorted_by(labels: Array, random: np.random.Generator) -> Array:
    """Return the samples' indices sorted by class, and in a random order within each."""
    shuffled = random.permutation(len(labels))
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def _cut(indices: Array, sizes: Array) -> list[Array]:
    """Cut `indices` into consecutive shares of these sizes."""
    return np.split(indices, np.cumsum(sizes)[:-1])
