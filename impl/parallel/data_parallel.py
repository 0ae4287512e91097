"""Data parallelism: a full replica on every rank, and gradients averaged as backward ends."""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import impl.distributed as dist
from impl import dtypes
from impl.autograd.flat import FlatGradients
from impl.autograd.methods.joining import cat
from impl.autograd.mode import is_grad_enabled, no_grad
from impl.autograd.tensor import Tensor
from impl.creation import tensor
from impl.nn import Module


class DistributedDataParallel(Module):
    """Starts every replica from rank 0's weights. After `backward`, each `.grad` is the plain mean
    over the ranks, whatever their batch sizes. Buffers are rank 0's at the start of each step.
    """

    def __init__(self, module: Module) -> None:
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self._trained:
            raise RuntimeError("DistributedDataParallel needs a parameter that requires grad")
        self.module = module
        for parameter in module.parameters():
            dist.broadcast(parameter, src=0)
        trained_here = [parameter.requires_grad for parameter in module.parameters()]
        trained_on_0 = tensor(trained_here)
        dist.broadcast(trained_on_0, src=0)
        if trained_on_0.tolist() != trained_here:
            raise RuntimeError(
                f"DistributedDataParallel: ranks 0 and {dist.get_rank()} froze different parameters"
            )
        self._reducer: _Reducer | None = None
        self._buffers_may_differ = self._has_buffers = next(module.buffers(), None) is not None
        self._sync_buffers()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._buffers_may_differ:
            self._sync_buffers()
        output = self.module(*args, **kwargs)
        if is_grad_enabled() and dist.get_world_size() > 1:
            if self._has_buffers:
                self._buffers_may_differ = True
            if self._reducer is None or self._reducer.is_outdated():
                self._reducer = _Reducer(self._trained)
            self._reducer.expect_backward()
            for each in _tensors_in(output):  # any later backward through the output counts too
                if each.grad_fn:
                    each.grad_fn.after_backward += (self._reducer.expect_backward,)
        return output

    @no_grad()
    def _sync_buffers(self) -> None:
        """One broadcast for each element type."""
        self._buffers_may_differ = False
        for alike in _by_dtype(self.module.buffers()):
            joined = cat([each.flatten() for each in alike])
            dist.broadcast(joined, src=0)
            if dist.get_rank():
                parts = joined.split([each.numel() for each in alike])
                for each, values in zip(alike, parts, strict=True):
                    each.copy_(values.view(each.shape))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reducer": None}  # a copy packs its own parameters


class _Reducer:
    """Averages the gradients when a backward pass that it expects has reached the parameters."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._leaves = {name: parameter._as_leaf() for name, parameter in parameters.items()}
        self._expecting = False
        self._parameters = parameters
        self._buckets = [FlatGradients(alike) for alike in _by_dtype(parameters.values())]

        reducer = weakref.ref(self)  # the parameters outlive their wrapper

        def backward_ended() -> None:
            if (alive := reducer()) and alive._expecting:
                alive._average()

        for leaf in self._leaves.values():
            leaf.after_backward = (backward_ended,)

    def is_outdated(self) -> bool:
        """A parameter that has changed its type or shape has a new leaf."""
        return any(self._parameters[name]._leaf is not leaf for name, leaf in self._leaves.items())

    def expect_backward(self) -> None:
        self._expecting = True

    def _average(self) -> None:
        self._expecting = False
        if unused := [name for name, leaf in self._leaves.items() if leaf.grad is None]:
            raise RuntimeError(
                f"DistributedDataParallel: no gradient reached {', '.join(unused)} on rank "
                f"{dist.get_rank()}. Use every parameter in each step, or freeze it first."
            )
        for bucket in self._buckets:
            with bucket.joined() as gradients:
                dist.all_reduce(gradients, dist.ReduceOp.AVG)


def _by_dtype(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    groups: defaultdict[dtypes.dtype, list[Tensor]] = defaultdict(list)
    for each in tensors:
        groups[each.dtype].append(each)
    return groups.values()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
