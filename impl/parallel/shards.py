"""`ddp` with `shards`: the same bits on any number of ranks.

A batch is cut into a fixed number of shards. Each goes through the model alone, with its own random
stream, and the gradients are added in the shards' order. Ranks only decide where that happens.
"""

import functools

import numpy as np

import impl
from impl import Tensor, dtypes, nn, optim
from impl.backend import Array
from impl.data.order import share
from impl.data.samples import Samples
from impl.distributed.ordered import sum_in_order
from impl.generator import select_part
from impl.parallel.ddp import DDPStrategy
from impl.parallel.strategy import Objective, Strategy
from impl.parallel.sync_batch_norm import SyncBatchNorm


def data_parallel(
    model: nn.Module,
    optimizer: optim.Optimizer,
    objective: Objective,
    shards: int | None,
    *,
    allow_unused: bool = False,
) -> Strategy:
    if shards:
        return ShardsStrategy(model, optimizer, objective, shards)
    return DDPStrategy(model, optimizer, objective, allow_unused=allow_unused)


def require_shardable(model: nn.Module) -> None:
    if any(isinstance(module, SyncBatchNorm) for module in model.modules()):
        raise ValueError(
            "shards go through the model one by one, so SyncBatchNorm cannot join them. "
            "Use BatchNorm, or no shards"
        )


class ShardsStrategy(DDPStrategy):
    def __init__(
        self, model: nn.Module, optimizer: optim.Optimizer, objective: Objective, shards: int
    ) -> None:
        require_shardable(model)
        super().__init__(model, optimizer, objective)
        self._shards = shards
        self._all_parameters = list(model.parameters())
        self._parameters = [each for each in self._all_parameters if each.requires_grad]
        self._sizes = [each.numel() for each in self._parameters]
        widest = functools.reduce(np.promote_types, (x._array.dtype for x in self._parameters))
        self._dtype = dtypes.of(widest)
        self._has_buffers = any(True for _ in model.buffers())

    def train_step(self, samples: Samples, batch: Array) -> Array:
        shards = range(min(self._shards, len(batch)))  # the others are empty
        ranks = range(self._world_size)
        by_rank = [shards[share(len(shards), rank, len(ranks))] for rank in ranks]
        mine, sums = by_rank[self._rank], self.objective.zeros(training=True)
        buffers = [each.clone() for each in self._model.buffers()] if self._has_buffers else []
        rows = impl.empty(len(mine), sum(self._sizes) + len(self._sizes), dtype=self._dtype)
        for shard in reversed(mine):  # the first one's buffers are kept, as rank 0's are in DDP
            if buffers:
                self._set_buffers(buffers)
            select_part(shard)
            inputs, targets = samples.take(batch[share(len(batch), shard, self._shards)])
            for parameter in self._all_parameters:  # one that was frozen may have an old gradient
                parameter.grad = None
            output = self._model(*inputs)
            loss = self.objective.loss_fn(output, targets)
            (loss * (len(targets) / len(batch))).backward()
            self._write_gradients(rows[shard - mine[0]])
            sums += self.objective.sums(loss, output, targets, training=True)

        self._adopt_gradients(sum_in_order(rows, [len(each) for each in by_rank]))
        select_part(self._shards)  # for an optimiser that draws
        self._optimizer.step()
        if buffers:
            self._replica._sync_buffers()
        return sums

    @impl.no_grad()
    def _set_buffers(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self._model.buffers(), values, strict=True):
            buffer.copy_(value)

    def _write_gradients(self, row: Tensor) -> None:
        """All gradients side by side, and then a 1 for each parameter that has one."""
        *places, used = row.split([*self._sizes, len(self._sizes)])
        for parameter, place in zip(self._parameters, places, strict=True):
            place.zero_() if parameter.grad is None else place.copy_(parameter.grad.flatten())
        used.copy_(impl.tensor([each.grad is not None for each in self._parameters]))

    def _adopt_gradients(self, total: Tensor) -> None:
        *places, used = total.split([*self._sizes, len(self._sizes)])
        for parameter, place, count in zip(self._parameters, places, used.tolist(), strict=True):
            parameter.grad = place.view(parameter.shape).to(parameter.dtype) if count else None
