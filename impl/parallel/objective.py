"""The loss and the metrics, and their sums over samples."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from impl.autograd.mode import no_grad
from impl.autograd.tensor import Tensor
from impl.backend import Array

LossFunction = Callable[[Any, Tensor], Tensor]  # of the output and the targets: a batch's mean
Metric = Callable[[Any, Tensor], Tensor | float]  # the same


@dataclass(frozen=True)
class Objective:
    loss_fn: LossFunction
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    metrics_in_training: bool = True

    def names(self, training: bool) -> list[str]:
        return ["loss", *self._metrics(training)]

    def zeros(self, training: bool) -> Array:
        return np.zeros(len(self.names(training)))

    def sums(self, count: int, loss: Tensor, *scored: Any, training: bool = True) -> Array:
        """Over `count` samples, in the order of `names`. `scored` is the output and the targets."""
        sums = [loss.item() * count]
        if metrics := self._metrics(training):
            with no_grad():
                sums += [float(metric(*scored)) * count for metric in metrics.values()]
        return np.array(sums)

    def _metrics(self, training: bool) -> Mapping[str, Metric]:
        return self.metrics if self.metrics_in_training or not training else {}


def accuracy(output: Tensor, targets: Tensor) -> float:
    """How often the highest score in dimension 1 is the target's. NaN if there are no classes."""
    has_classes = isinstance(output, Tensor) and output.ndim == targets.ndim + 1 > 1
    if not has_classes or output.shape[1] < 2 or output.shape[2:] != targets.shape[1:]:
        return math.nan
    return (output.argmax(1) == targets).sum().item() / targets.numel()
