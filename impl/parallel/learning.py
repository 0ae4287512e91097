"""The part of a training step that strategies compile: from a batch's rows to the update."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from impl import Tensor, nn, optim
from impl.backend import Array
from impl.compiler import CompiledStep
from impl.data.samples import Batch
from impl.parallel.strategy import LossFunction, Objective
from impl.parallel.sync_batch_norm import samples_uncounted


class Learner:
    """With no optimiser, it stops at the gradients."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | None,
        objective: Objective,
        compile: bool,
    ) -> None:
        self._objective, self._is_scored = objective, len(objective.names(training=True)) > 1
        step = functools.partial(
            _step,
            model=model,
            optimizer=optimizer,
            loss_fn=objective.loss_fn,
            is_scored=self._is_scored,
        )
        self.compiled = CompiledStep(step, warn=False) if compile else None
        self._step: Callable[..., Any] = self.compiled or step

    def learn(self, batch: Batch, weight: float) -> Array:
        """Backward starts from the mean loss times `weight`. Returns the batch's sums."""
        result = self._step(weight, batch.rows, *batch.tensors)
        count = len(batch.tensors[-1] if batch.rows is None else batch.rows)
        return self._objective.sums(count, *result if self._is_scored else (result,))


def _step(
    weight: float,
    rows: Tensor | None,
    *tensors: Tensor,
    model: nn.Module,
    optimizer: optim.Optimizer | None,
    loss_fn: LossFunction,
    is_scored: bool,
) -> Any:
    *inputs, targets = tensors if rows is None else [each[rows] for each in tensors]
    with nullcontext() if weight else samples_uncounted():
        output = model(*inputs)
        loss = loss_fn(output, targets)
    (loss if weight == 1 else loss * weight).backward()
    if optimizer is not None:
        optimizer.step()
    return (loss, output, targets) if is_scored else loss
