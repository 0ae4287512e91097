"""The `ddp` strategy: ranks split each batch, and take the step that one process would."""

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.backend import Array
from impl.data.order import share
from impl.data.samples import Samples
from impl.parallel.data_parallel import DistributedDataParallel
from impl.parallel.learning import Learner
from impl.parallel.strategy import Objective


class DDPStrategy:
    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        objective: Objective,
        *,
        allow_unused: bool = False,
        compile: bool = True,
    ) -> None:
        self._model, self._optimizer, self.objective = model, optimizer, objective
        self._replica = DistributedDataParallel(model, find_unused_parameters=allow_unused)
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._learner = Learner(self._replica, optimizer, objective, compile)
        self.compiled = self._learner.compiled

    def train_step(self, samples: Samples, batch: Array) -> Array:
        mine = batch[share(len(batch), self._rank, self._world_size)]
        self._optimizer.zero_grad()
        if not len(mine):  # few models can take an empty batch, so the rank borrows a sample
            self._learner.learn(samples.take(batch[:1]), 0)
            return self.objective.zeros(training=True)
        # Ranks are averaged equally, so a rank's mean loss is weighted by its part of the batch.
        return self._learner.learn(samples.take(mine), len(mine) * self._world_size / len(batch))

    @impl.no_grad()
    def evaluate(self, samples: Samples, batch_size: int) -> tuple[int, Array]:
        self._replica._sync_buffers()  # rank 0's model is the one that is scored and kept
        mine = share(len(samples), self._rank, self._world_size)
        scored, sums = 0, self.objective.zeros(training=False)
        for start in range(mine.start, mine.stop, batch_size):
            *inputs, targets = samples.take(
                slice(start, min(start + batch_size, mine.stop))
            ).tensors
            output = self._model(*inputs)
            loss = self.objective.loss_fn(output, targets)
            sums += self.objective.sums(len(targets), loss, output, targets, training=False)
            scored += len(targets)
        return scored, sums

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict()
