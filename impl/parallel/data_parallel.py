"""Data parallelism: a full replica on every rank, and gradients averaged as backward ends."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import impl.distributed as dist
from impl import dtypes
from impl.autograd.flat import FlatGradients
from impl.autograd.mode import is_grad_enabled
from impl.autograd.tensor import Tensor
from impl.nn import Module


class DistributedDataParallel(Module):
    """Starts every replica from rank 0's weights. After `backward`, each `.grad` is the plain mean
    over the ranks, whatever their batch sizes.
    """

    def __init__(self, module: Module) -> None:
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self._trained:
            raise RuntimeError("DistributedDataParallel needs a parameter that requires grad")
        self.module = module
        for parameter in module.parameters():
            dist.broadcast(parameter, src=0)
        self._buckets: list[FlatGradients] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if is_grad_enabled() and dist.get_world_size() > 1:
            if not self._buckets:
                self._buckets = self._pack()
            nodes = [tensor.grad_fn for tensor in _tensors_in(output) if tensor.grad_fn]
            if not nodes:
                raise RuntimeError(
                    "DistributedDataParallel found no tensor computed from the parameters in the "
                    "output. Return tensors, or tuples, lists, dicts or dataclasses of them."
                )
            for node in nodes:
                node.after_backward += (self._average_gradients,)
        return output

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buckets": []}  # a copy packs its own parameters

    def _pack(self) -> list[FlatGradients]:
        by_dtype: defaultdict[dtypes.dtype, list[Tensor]] = defaultdict(list)
        for parameter in self._trained.values():
            by_dtype[parameter.dtype].append(parameter)
        return [FlatGradients(parameters) for parameters in by_dtype.values()]

    def _average_gradients(self) -> None:
        if unused := [name for name, p in self._trained.items() if p._as_leaf().grad is None]:
            raise RuntimeError(
                f"DistributedDataParallel: no gradient reached {', '.join(unused)} on rank "
                f"{dist.get_rank()}. Use every parameter in each step, or freeze it first."
            )
        for bucket in self._buckets:
            with bucket.joined() as gradients:
                dist.all_reduce(gradients, dist.ReduceOp.AVG)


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
