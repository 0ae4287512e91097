"""The one per-rank training loop. How the work is spread is the strategy's business."""

import copy
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import impl
import impl.distributed as dist
from impl import nn, optim
from impl.backend import Array
from impl.data.order import batches, epoch_order
from impl.generator import select_stream
from impl.parallel.strategy import Samples, Strategy

_WARM_UP_STEPS = 3


@dataclass
class TrainState:
    """All that the loop needs to go on from where it is."""

    model: nn.Module
    optimizer: optim.Optimizer
    schedule: optim.lr_scheduler.LRScheduler | None = None  # stepped with the optimiser
    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished in the current epoch
    loss_sum: float = 0.0  # this rank's part, over those steps

    def state_dict(self) -> dict[str, Any]:
        """A copy, which training does not change."""
        parts = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule and self.schedule.state_dict(),
        }
        return copy.deepcopy({**vars(self), **parts})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(saved["schedule"])
        self.epoch, self.step, self.loss_sum = saved["epoch"], saved["step"], saved["loss_sum"]


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # counted from 1
    train_loss: float  # over all ranks, as are the next two
    test_correct: int
    test_samples: int
    seconds: float  # on this rank, with batching and without evaluation
    traffic: Mapping[str, dist.Traffic]  # on this rank, within those seconds


def warm_up(strategy: Strategy, state: TrainState, train: Samples, batch_size: int) -> None:
    """Load the kernels and touch the buffers with a few steps, then undo those."""
    saved = state.state_dict()
    batch = epoch_order(len(train.labels), 0, 0)[:batch_size]
    for _ in range(_WARM_UP_STEPS):
        strategy.train_step(train, batch)
    state.load_state_dict(saved)


def step(strategy: Strategy, state: TrainState, train: Samples, batch: Array) -> float:
    """Returns this rank's part of the batch's summed loss."""
    loss_sum = strategy.train_step(train, batch)
    if state.schedule:
        state.schedule.step()
    return loss_sum


def fit(
    strategy: Strategy,
    state: TrainState,
    train: Samples,
    test: Samples,
    *,
    epochs: int,
    batch_size: int,
    seed: int,
) -> Iterator[EpochResult]:
    """Train until `epochs` are finished, yielding after each. `batch_size` is the global batch."""
    samples, rank = len(train.labels), dist.get_rank()
    while state.epoch < epochs:
        state.model.train()
        dist.barrier()
        before, started = dist.ledger(), time.perf_counter()
        for batch in batches(epoch_order(samples, seed, state.epoch), batch_size)[state.step :]:
            select_stream(seed, state.epoch, state.step, rank)
            state.loss_sum += step(strategy, state, train, batch)
            state.step += 1
        seconds = time.perf_counter() - started
        traffic = {kind: total - before[kind] for kind, total in dist.ledger().items()}

        loss_sum = impl.tensor(state.loss_sum, dtype=impl.float64)
        dist.all_reduce(loss_sum)
        state.epoch, state.step, state.loss_sum = state.epoch + 1, 0, 0.0
        state.model.eval()
        correct, scored = strategy.evaluate(test)
        yield EpochResult(state.epoch, loss_sum.item() / samples, correct, scored, seconds, traffic)
