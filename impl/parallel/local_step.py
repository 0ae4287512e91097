"""What a rank that runs every layer compiles: from a batch's rows to the update."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from impl import Tensor, nn
from impl.compiler.compiled import QuietStep
from impl.data.samples import Batch
from impl.parallel.objective import LossFunction, Objective, Sums
from impl.parallel.sync_batch_norm import counted


class LocalStep:
    """With no `update`, it stops at the gradients."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        compile: bool,
        update: Callable[[], None] | None = None,
    ) -> None:
        self._objective, self._is_scored = objective, len(objective.names(training=True)) > 1
        step = functools.partial(
            _step,
            model=model,
            update=update,
            loss_fn=objective.loss_fn,
            is_scored=self._is_scored,
        )
        self.compiled = QuietStep(step) if compile else None
        self._step: Callable[..., Any] = self.compiled or step

    def learn(self, batch: Batch, weight: float) -> Sums:
        """Backward starts from the mean loss times `weight`. Returns the sums of what counts."""
        result = self._step(weight, batch.rows, *batch.tensors)
        if not weight:
            return self._objective.zeros(training=True)
        return self._objective.sums(batch.size, *result if self._is_scored else (result,))


def _step(
    weight: float,
    rows: Tensor | None,
    *tensors: Tensor,
    model: nn.Module,
    update: Callable[[], None] | None,
    loss_fn: LossFunction,
    is_scored: bool,
) -> Any:
    *inputs, targets = tensors if rows is None else [each[rows] for each in tensors]
    with nullcontext() if weight else counted.set_to(False):
        output = model(*inputs)
        loss = loss_fn(output, targets)
    (loss if weight == 1 else loss * weight).backward()
    if update:
        update()
    return (loss, output, targets) if is_scored else loss
