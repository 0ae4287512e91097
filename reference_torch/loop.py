"""One rank's training loop, over a data set that is kept as tensors on its device."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from reference_torch.devices import CPU, synchronize
from reference_torch.group import barrier
from reference_torch.losses import Measure, cross_entropy, with_denominator
from reference_torch.models import fixed_buffers
from reference_torch.strategies.ddp import DDP

_WARM_UP_STEPS = 5  # DDP rebuilds its buckets in the first ones


@dataclass(frozen=True)
class Samples:
    """The inputs and labels of a data set or a batch.

    `augmented`, if given, returns the inputs to train on for some indices, in place of the stored.
    """

    inputs: Tensor
    labels: Tensor
    augmented: Callable[[Tensor], Tensor] | None = None

    def channels_last(self) -> "Samples":
        """Return the samples with their images in the channels-last memory layout."""
        return replace(self, inputs=self.inputs.contiguous(memory_format=torch.channels_last))

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Gather the inputs and labels with these indices, keeping the inputs' memory layout."""
        labels, is_plain = self.labels.index_select(0, rows), self.inputs.is_contiguous()
        if self.augmented:
            layout = torch.contiguous_format if is_plain else torch.channels_last
            return self.augmented(rows).to(self.inputs.device, memory_format=layout), labels
        if is_plain:
            return self.inputs.index_select(0, rows), labels
        return self.inputs.movedim(1, 3).index_select(0, rows).movedim(3, 1), labels


class OwnRows(NamedTuple):
    """A replica's part of a global batch, if it has only its own samples."""

    rows: Tensor  # their indices, or that of one placeholder if it has none
    own: int  # how many they are
    size: int  # the samples of all replicas


Batch = Tensor | OwnRows  # A tensor has the indices of all the batch's samples.


class Total(NamedTuple):
    """A loss or a metric, as a sum over all ranks and what it is divided by to give the mean."""

    sum: float
    denominator: float


class Replica:
    """One rank's training loop, with a strategy such as `DDP(model, group)` and its optimiser.

    With `compile`, the forward pass runs under `torch.compile`. `schedule` advances after every
    step. `loss` returns a mean over the samples, or a sum and its denominator.
    """

    def __init__(
        self,
        strategy: DDP,
        optimizer: torch.optim.Optimizer,
        schedule: LRScheduler | None,
        compile: bool = False,
        max_grad_norm: float | None = None,
        loss: Measure = cross_entropy,
    ) -> None:
        self.strategy, self.optimizer, self.schedule = strategy, optimizer, schedule
        self.model, self.device = strategy.model, strategy.device
        self._max_grad_norm, self._is_compiled = max_grad_norm, compile
        # Layers in evaluation mode count as frozen, unless the entire model is in that mode.
        in_eval = [module for module in self.model.modules() if not module.training]
        self._frozen = in_eval if len(in_eval) < len(list(self.model.modules())) else []
        self._set_training_mode()
        strategy.open(loss, compile)

    def close(self) -> None:
        """Close the strategy, which must be done before the process group is destroyed."""
        self.strategy.close()

    def step(self, samples: Samples, batch: Tensor) -> float:
        """Train on a global batch of indices, and return the summed loss of this rank's samples."""
        return float(self.steps(samples, [batch])[0])

    def steps(self, samples: Samples, batches: Iterable[Batch]) -> tuple[Any, Any]:
        """Train on each global batch. Return the summed loss of this rank, and its denominator.

        On a GPU the sum is a tensor, so that no step waits for the device.
        """
        loss_sum: Any = 0.0  # On the CPU, a float is quicker than a tensor.
        denominator: Any = 0
        if self.device != CPU:
            loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in batches:
            loss, count = self._update(samples, batch)
            if self.schedule is not None:
                self.schedule.step()
            loss_sum += (loss.item() if self.device == CPU else loss.detach()) * count
            denominator += count
        return loss_sum, denominator

    def timed_steps(
        self,
        runs: Iterable[tuple[Samples, Iterable[Batch]]],
        meter: AbstractContextManager[Any] | None = None,
    ) -> tuple[Total, float]:
        """Train on some batches of each of the samples. Return the loss and the slowest time.

        `meter` is entered for the steps alone, without the calls that pool their figures.
        """
        self._set_training_mode()
        barrier(self.device, self.strategy.group)
        with meter or nullcontext():
            started = time.perf_counter()
            sums = map(sum, zip(*[self.steps(*run) for run in runs], strict=True))
            synchronize(self.device)
            seconds = time.perf_counter() - started
        return Total(*map(self.total, sums)), self.total(seconds, dist.ReduceOp.MAX)

    def _update(self, samples: Samples, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """Run forward, backward and the optimiser on this replica's slice of a global batch.

        Returns the mean loss of that slice, and its denominator.
        """
        rows, count, size = batch if isinstance(batch, OwnRows) else self._own_rows(batch)
        self.strategy.zero_grad(self.optimizer)
        loss_and_denominator = self.strategy.backward(*samples.take(rows), count, size)
        if self._max_grad_norm:
            self.strategy.clip(self._max_grad_norm)
        self.strategy.update(self.optimizer)
        return loss_and_denominator

    @torch.no_grad()
    def evaluate(
        self, batches: Iterable[tuple[Samples, slice]], measures: Mapping[str, Measure]
    ) -> dict[str, Total]:
        """Score this replica's batches, and return the total of each measure over all replicas."""
        self.model.eval()
        sums = np.zeros((len(measures), 2))
        with self.strategy.agreed():
            for samples, rows in batches:
                output, labels = self.strategy.output(samples.inputs[rows]), samples.labels[rows]
                if self.strategy.reports:
                    sums += [_score(measure, output, labels) for measure in measures.values()]
        return {
            name: Total(*map(self.total, row)) for name, row in zip(measures, sums, strict=True)
        }

    def total(self, number: Tensor | float, op: Any = dist.ReduceOp.SUM) -> float:
        """Return the sum of a number over all ranks, or the result of another reduction."""
        value = torch.tensor(float(number), dtype=torch.float64, device=self.device)
        if self.strategy.size > 1:
            dist.all_reduce(value, op, self.strategy.group)
        return value.item()

    def warm_up(self, train: Samples, batch_size: int) -> None:
        """Take a few steps of each batch size that will occur, and then undo their updates.

        This keeps one-off costs, such as compilation, out of the timed epochs.
        """
        weights, state = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        batches = torch.arange(len(train.labels), device=self.device).split(batch_size)
        with fixed_buffers(self.model):
            for batch in (batches[-1], *[batches[0]] * _WARM_UP_STEPS):
                self._update(train, batch)
        # A model that reads its tensors' values is compiled again and again, up to torch's limit.
        for batch in batches if self._is_compiled else ():
            compilations = self.compilations()
            self._update(train, batch)
            if self.compilations() == compilations:
                break
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        self.strategy.reset()

    def compilations(self) -> int:
        """Return how many frames `torch.compile` has processed so far in this process."""
        return int(torch._dynamo.utils.counters["frames"]["total"])

    def _set_training_mode(self) -> None:
        """Switch to training mode, except for the layers that the model's author has frozen."""
        self.model.train()
        for module in self._frozen:
            module.training = False

    def _own_rows(self, batch: Tensor) -> tuple[Tensor, int, int]:
        """Return the `OwnRows` of this replica's slice of a batch, as `tensor_split` cuts it."""
        own = self.strategy.replica
        size, remainder = divmod(batch.shape[0], self.strategy.replicas)
        start, count = own * size + min(own, remainder), size + (own < remainder)
        # Without samples it must still join the all-reduce. It takes one with a weight of zero.
        return batch[start : start + count] if count else batch[:1], count, batch.shape[0]


@torch.inference_mode()
def _score(measure: Measure, output: Any, labels: Tensor) -> list[float]:
    """Return a measure's sum over one batch, and its denominator."""
    result, count = with_denominator(measure)(output, labels), len(labels)
    pair = result if isinstance(result, tuple) else (float(result) * count, count)
    return [float(number) for number in pair]
