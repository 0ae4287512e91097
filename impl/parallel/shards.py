"""`ddp` with `shards`: the same bits on any number of ranks.

A batch is cut into a fixed number of shards. Each goes through the model alone, with its own random
stream, and the gradients are added in the shards' order. Ranks only decide where that happens.
"""

import functools
import itertools

import numpy as np

import impl
from impl import Tensor, dtypes, nn, optim
from impl.autograd.tensor import wrap
from impl.backend import Array
from impl.data.order import share
from impl.data.samples import Samples
from impl.distributed.ordered import sum_in_order
from impl.generator import select_part
from impl.parallel.ddp import DDPStrategy
from impl.parallel.learning import Learner
from impl.parallel.strategy import Objective, Strategy
from impl.parallel.sync_batch_norm import SyncBatchNorm


def data_parallel(
    model: nn.Module,
    optimizer: optim.Optimizer,
    objective: Objective,
    shards: int | None,
    *,
    allow_unused: bool = False,
    compile: bool = True,
) -> Strategy:
    if shards:
        return ShardsStrategy(model, optimizer, objective, shards, compile)
    return DDPStrategy(model, optimizer, objective, allow_unused=allow_unused, compile=compile)


def require_shardable(model: nn.Module) -> None:
    if any(isinstance(module, SyncBatchNorm) for module in model.modules()):
        raise ValueError(
            "shards go through the model one by one, so SyncBatchNorm cannot join them. "
            "Use BatchNorm, or no shards"
        )


class ShardsStrategy(DDPStrategy):
    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        objective: Objective,
        shards: int,
        compile: bool,
    ) -> None:
        require_shardable(model)
        super().__init__(model, optimizer, objective)
        self._learner, self._shards = Learner(model, None, objective, compile), shards
        self.compiled = self._learner.compiled
        self._all_parameters = list(model.parameters())
        self._parameters = [each for each in self._all_parameters if each.requires_grad]
        ends = list(itertools.accumulate((each.numel() for each in self._parameters), initial=0))
        self._spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._size = ends[-1]
        widest = functools.reduce(np.promote_types, (x._array.dtype for x in self._parameters))
        self._dtype = dtypes.of(widest)
        self._has_buffers = any(True for _ in model.buffers())

    def train_step(self, samples: Samples, batch: Array) -> Array:
        shards = range(min(self._shards, len(batch)))  # the others are empty
        ranks = range(self._world_size)
        by_rank = [shards[share(len(shards), rank, len(ranks))] for rank in ranks]
        mine, sums = by_rank[self._rank], self.objective.zeros(training=True)
        buffers = [each.clone() for each in self._model.buffers()] if self._has_buffers else []
        rows = impl.empty(len(mine), self._size + len(self._spans), dtype=self._dtype)
        for shard in reversed(mine):  # the first one's buffers are kept, as rank 0's are in DDP
            if buffers:
                self._set_buffers(buffers)
            select_part(shard)
            part = batch[share(len(batch), shard, self._shards)]
            for parameter in self._all_parameters:  # one that was frozen may have an old gradient
                parameter._zero_grad(set_to_none=True)
            sums += self._learner.learn(samples.take(part), len(part) / len(batch))
            self._write_gradients(rows._array[shard - mine[0]])

        self._adopt_gradients(sum_in_order(rows, [len(each) for each in by_rank])._array)
        select_part(self._shards)  # for an optimiser that draws
        self._optimizer.step()
        if buffers:
            self._replica._sync_buffers()
        return sums

    @impl.no_grad()
    def _set_buffers(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self._model.buffers(), values, strict=True):
            buffer.copy_(value)

    def _write_gradients(self, row: Array) -> None:
        """All gradients side by side, and then a 1 for each parameter that has one."""
        grads = [each._as_leaf().grad for each in self._parameters]  # `.grad` would copy them
        for span, grad in zip(self._spans, grads, strict=True):
            row[span] = 0 if grad is None else grad.reshape(-1)
        row[self._size :] = [grad is not None for grad in grads]

    def _adopt_gradients(self, total: Array) -> None:
        for parameter, span, count in zip(
            self._parameters, self._spans, total[self._size :], strict=True
        ):
            grad = total[span].reshape(parameter.shape).astype(parameter._array.dtype, copy=False)
            parameter.grad = wrap(grad) if count else None
