"""Plain DistributedDataParallel, whose methods the other strategies override."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim import Optimizer

from reference_torch.losses import Measure
from reference_torch.models import copy_of

Group = dist.ProcessGroup | None  # None is the default group, or no group for a single rank.
Tensors = dict[str, Tensor]  # by their names in the full model


class DDP:
    """One rank's side of data parallelism over `group`. A single rank runs the model as it is.

    Make the optimiser with `optimizer`, and give both to a `Replica`, which does the rest.

    Attributes:
        model: The part of the model that this rank holds.
        parameters: The tensors that the optimiser may be given.
        replica: Which copy of the model this rank works on, and so which slice of each batch.
        replicas: The number of those copies.
        stream: Ranks with the same number must draw the same dropout masks.
        reports: Whether this rank's losses and scores count. One rank of each replica reports.
        phase: The steps since the ranks last averaged their weights, if they do so only at times.
    """

    phase = 0
    _pools_denominators = True

    def __init__(self, model: nn.Module, group: Group = None) -> None:
        for parameter in model.parameters():  # A fused optimiser assumes that memory has no gaps.
            if torch.empty_like(parameter).stride() != parameter.stride():
                parameter.data = parameter.data.contiguous()
        self.model, self.group = model, group
        self.parameters: Tensors = dict(model.named_parameters())
        self.device = next(model.parameters()).device
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1
        self.replica, self.replicas = self.rank, self.size
        self.stream, self.reports = self.rank, True
        self._copies = group  # The ranks that hold the same part of the model as this one.

    def optimizer(self, kind: str, groups: Iterable[Any] = (), **options: Any) -> Optimizer:
        """Create the optimiser `torch.optim.<kind>` for `parameters` or their `groups`."""
        return getattr(torch.optim, kind)(self._groups(groups), **fastest_form(kind), **options)

    def open(self, loss: Measure, compile: bool) -> None:
        """Get ready to train. With `compile`, the model and the loss run under `torch.compile`."""
        self.forward, self._loss = self._wrapped(self.model), loss
        self._run = compiled(_forward_and_loss) if compile else _forward_and_loss

    def close(self) -> None:
        """Drop what `open` has made, which must be done before the process group is destroyed."""
        del self.forward

    def zero_grad(self, optimizer: Optimizer) -> None:
        """Remove the last step's gradients."""
        optimizer.zero_grad()

    def backward(self, inputs: Tensor, labels: Tensor, count: int, size: int) -> tuple[Tensor, Any]:
        """Compute the gradients of a batch of `size` samples, of which this replica has `count`.

        Returns the mean loss of this replica's samples, and its denominator.
        """
        loss = self._run(self.forward, self._loss, inputs, labels)
        weight: Any = count * self.replicas / size  # The replicas are averaged equally.
        denominator: Any = count
        if isinstance(loss, tuple):
            counted = torch.as_tensor(loss[1], device=self.device).detach()
            loss, denominator = divided(loss[0], counted), counted.double() * bool(count)
            if self._pools_denominators:  # Only the replicas together know that of the batch.
                everyone = denominator.clone()
                if self.replicas > 1:
                    dist.all_reduce(everyone, group=self._copies)
                weight = divided(denominator * self.replicas, everyone)
        (loss if isinstance(weight, float) and weight == 1 else loss * weight).backward()
        return loss, denominator

    def clip(self, max_norm: float) -> None:
        """Scale the gradients down, if the L2 norm of all of them is above `max_norm`."""
        nn.utils.clip_grad_norm_(self.parameters.values(), max_norm, foreach=True)

    def update(self, optimizer: Optimizer) -> None:
        """Update the weights from the gradients."""
        optimizer.step()

    def reset(self) -> None:
        """Forget what earlier steps have left in the strategy's own state."""
        self.phase = 0

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Give all replicas the model that is scored and saved, which has the first's buffers."""
        for buffer in self.model.buffers() if self.replicas > 1 else ():
            dist.broadcast(buffer, group=self._copies, group_src=0)
        yield

    @torch.inference_mode()
    def output(self, inputs: Tensor) -> Any:
        """Run the full model without a graph. Only a rank that `reports` need get the output."""
        return self.model(inputs)

    def predict(self, inputs: Tensor) -> Any:
        """Return the full model's output on every rank."""
        return self.model(inputs)

    def gathered(self, tensors: Tensors) -> Tensors:
        """Join the parts that a replica's ranks hold of weights, gradients or optimiser state."""
        return tensors

    def own(self, tensors: Tensors) -> Tensors:
        """Return this rank's part of such tensors of the full model."""
        return tensors

    def payload_bytes(self, inputs: Tensor, labels: Tensor) -> int | None:
        """Return the bytes that a step hands to all-reduce, or None if they cannot be counted.

        A hook that counts them slows DDP down, so it is put on a copy of the model.
        """
        sizes = []

        def count(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
            sizes.append(bucket.buffer().nbytes)
            return allreduce_hook(group, bucket)

        if self.size > 1:
            counted = self._ddp(copy_of(self.model))
            counted.register_comm_hook(self.group, count)
            loss = self._loss(counted(inputs), labels)
            (loss[0] if isinstance(loss, tuple) else loss).backward()
        return sum(sizes)

    def _groups(self, groups: Iterable[Any]) -> list[Any]:
        """Return the optimiser's groups, by default one. It is empty if this rank has no weight."""
        return list(groups) or [{"params": list(self.parameters.values())}]

    def _wrapped(self, model: nn.Module) -> nn.Module:
        """Return the module that a training step calls."""
        return self._ddp(model) if self.size > 1 else model

    def _ddp(self, model: nn.Module, **options: Any) -> nn.parallel.DistributedDataParallel:
        """Wrap a model in DDP, with gradients as views of the buckets, which saves a copy."""
        return nn.parallel.DistributedDataParallel(
            model, process_group=self.group, gradient_as_bucket_view=True, **options
        )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function or a module under `torch.compile`, specialised for each shape."""
    # This logger would warn about DDP's own code.
    logging.getLogger("torch._dynamo.variables").setLevel(logging.ERROR)
    torch.compiler.reset()  # Or earlier runs would count towards the recompilation limit.
    return torch.compile(function, dynamic=False)


def divided(total: Tensor, denominator: Tensor) -> Tensor:
    """Divide a sum by its denominator. If nothing was counted, the sum of zero stays as it is."""
    return total / denominator.where(denominator != 0, 1)


def from_each_rank(tensors: Tensors, group: Group) -> list[Tensors]:
    """Return the tensors that each rank of the group passes, on the CPU."""
    by_rank: list[Any] = [None] * dist.get_world_size(group)
    arrays = {name: x.numpy(force=True) for name, x in tensors.items()}  # They pickle far faster.
    dist.all_gather_object(by_rank, arrays, group)
    return [{name: torch.from_numpy(x) for name, x in theirs.items()} for theirs in by_rank]


def merged(tensors: Tensors, group: Group) -> Tensors:
    """Add to this rank's tensors those that only other ranks of the group have."""
    return {k: x for theirs in from_each_rank(tensors, group) for k, x in theirs.items()} | tensors


def _forward_and_loss(model: nn.Module, loss: Measure, inputs: Tensor, labels: Tensor) -> Any:
    """Return the loss of a batch. This is the function that gets compiled."""
    return loss(model(inputs), labels)


def fastest_form(kind: str) -> dict[str, bool]:
    """Return the option that makes `torch.optim.<kind>` fused, or else batched, if it has one.

    Torch's default form makes several passes over the weights, and on the CPU loops over the
    parameters in Python.
    """
    options = inspect.signature(getattr(torch.optim, kind)).parameters
    return next(({form: True} for form in ("fused", "foreach") if form in options), {})
