"""The `ddp` strategy: ranks split each batch, and take the step that one process would."""

from contextlib import nullcontext

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.backend import Array
from impl.data.order import share
from impl.parallel.data_parallel import DistributedDataParallel
from impl.parallel.strategy import LossFunction, Samples
from impl.parallel.sync_batch_norm import samples_uncounted

_EVALUATION_BATCH = 1000


class DDPStrategy:
    def __init__(self, model: nn.Module, optimizer: optim.Optimizer, loss_fn: LossFunction) -> None:
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._replica = DistributedDataParallel(model)
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()

    def train_step(self, samples: Samples, batch: Array) -> float:
        mine = batch[share(len(batch), self._rank, self._world_size)]
        # Few models can take an empty batch, so a rank with no sample borrows one.
        rows = impl.from_numpy(mine if len(mine) else batch[:1])
        self._optimizer.zero_grad()
        with nullcontext() if len(mine) else samples_uncounted():
            loss = self._loss_fn(self._replica(samples.inputs[rows]), samples.labels[rows])
        # Ranks are averaged equally, so a rank's mean loss is weighted by its part of the batch.
        weight = len(mine) * self._world_size / len(batch)
        (loss if weight == 1 else loss * weight).backward()
        self._optimizer.step()
        return loss.item() * len(mine)

    @impl.no_grad()
    def evaluate(self, samples: Samples) -> tuple[int, int]:
        self._replica._sync_buffers()  # rank 0's model is the one that is scored and kept
        mine = share(len(samples.labels), self._rank, self._world_size)
        inputs, labels = samples.inputs[mine], samples.labels[mine]
        correct = scored = 0
        for start in range(0, len(labels), _EVALUATION_BATCH):
            rows = slice(start, start + _EVALUATION_BATCH)
            hits = self._model(inputs[rows]).argmax(1) == labels[rows]
            correct, scored = correct + hits.sum().item(), scored + len(hits)
        counts = impl.tensor([correct, scored])
        dist.all_reduce(counts)
        return counts[0].item(), counts[1].item()

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict()
