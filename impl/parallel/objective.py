"""The loss and the metrics, and their sums over samples."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from impl.autograd.mode import no_grad
from impl.autograd.tensor import Tensor
from impl.backend.memory import is_array, number_in, on_host
from impl.dtypes import float64

LossFunction = Callable[[Any, Tensor], Tensor]  # of the output and the targets: a batch's mean
Metric = Callable[[Any, Tensor], Tensor | float]  # the same


class Sums(tuple[Any, ...]):
    """Numbers that add up one by one. Those of a GPU stay there until they are read."""

    def __add__(self, other: tuple[Any, ...]) -> "Sums":
        return Sums(map(operator.add, self, other))

    def read(self) -> list[float]:
        return [float(on_host(each) if is_array(each) else each) for each in self]


@dataclass(frozen=True)
class Objective:
    loss_fn: LossFunction
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    metrics_in_training: bool = True

    def names(self, training: bool) -> list[str]:
        return ["loss", *self._metrics(training)]

    def zeros(self, training: bool) -> Sums:
        return Sums([0.0] * len(self.names(training)))

    def sums(self, count: int, loss: Tensor, *scored: Any, training: bool = True) -> Sums:
        """Over `count` samples, in the order of `names`. `scored` is the output and the targets."""
        sums = [_number(loss) * count]
        if metrics := self._metrics(training):
            with no_grad():
                sums += [_number(metric(*scored)) * count for metric in metrics.values()]
        return Sums(sums)

    def _metrics(self, training: bool) -> Mapping[str, Metric]:
        return self.metrics if self.metrics_in_training or not training else {}


def accuracy(output: Tensor, targets: Tensor) -> Tensor | float:
    """How often the highest score in dimension 1 is the target's. NaN if there are no classes."""
    has_classes = isinstance(output, Tensor) and output.ndim == targets.ndim + 1 > 1
    if not has_classes or output.shape[1] < 2 or output.shape[2:] != targets.shape[1:]:
        return math.nan
    return (output.argmax(1) == targets).mean(dtype=float64)


def _number(value: Tensor | float) -> Any:
    if isinstance(value, Tensor) and value._array.size == 1:
        return number_in(value._array)
    return float(value)
