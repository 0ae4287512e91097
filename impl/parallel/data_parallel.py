"""Data parallelism: a full replica on every rank, and gradients averaged by backward."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import impl.distributed as dist
from impl.autograd.graph import Version
from impl.autograd.methods.joining import cat
from impl.autograd.mode import is_grad_enabled, no_grad
from impl.autograd.tensor import Tensor
from impl.backend import Array, dispatch
from impl.creation import tensor
from impl.distributed.groups import Group, require_member, spans_hosts
from impl.nn import Module
from impl.parallel.reducer import Reducer, buckets

_BUCKET_MB = 25
_OVERLAPPED_BUCKET_MB = 4


class DistributedDataParallel(Module):
    """Starts every replica from the first rank's weights. After `backward`, each `.grad` is the
    plain mean over the ranks, whatever their batch sizes. Buffers are the first rank's at the start
    of each step.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Group = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        *,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        """`dim` concerns only `device_ids`, and gradients always lie in their buckets."""
        if device_ids or output_device is not None:
            raise ValueError(
                "device_ids and output_device are for GPUs. Leave them out on the CPU."
            )
        if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
            raise ValueError(f"bucket_cap_mb must be 0 or more, got {bucket_cap_mb}")
        self._named = dict(module.named_parameters())
        if not any(parameter.requires_grad for parameter in self._named.values()):
            raise RuntimeError("DistributedDataParallel needs a parameter that requires grad")
        self.module = module
        self._group: Group = process_group
        self.find_unused_parameters = find_unused_parameters or static_graph
        self.require_backward_grad_sync = True
        # On one host the exchange is work for the same cores, and a second thread only adds to it.
        self._overlap = spans_hosts(self.process_group)
        default_mb = _OVERLAPPED_BUCKET_MB if self._overlap else _BUCKET_MB
        self._bucket_bytes = (default_mb if bucket_cap_mb is None else bucket_cap_mb) * 2**20
        self._reducer: Reducer | None = None
        self._trained = self._trained_leaves()
        wanted = broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        self._syncs_buffers = wanted is not False and next(module.buffers(), None) is not None
        self._buffers_may_differ = self._syncs_buffers
        if init_sync:
            for parameter in module.parameters():
                dist.broadcast(parameter, group=self.process_group, group_src=0)
            self._require_same_frozen()
            if broadcast_buffers is not False:
                self._sync_buffers()

    @property
    def process_group(self) -> dist.ProcessGroup:
        return require_member("DistributedDataParallel", self._group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._buffers_may_differ:
            self._sync_buffers()
        group = self.process_group
        is_shared_step = is_grad_enabled() and group.size() > 1
        if is_shared_step and self.require_backward_grad_sync and self._syncs_buffers:
            self._buffers_may_differ = True
        calls_before, output = group._sequence, self.module(*args, **kwargs)
        if is_shared_step:
            reducer = self._current_reducer()
            if self.require_backward_grad_sync:
                reducer.expect_backward(_tensors_in(output), group._sequence > calls_before)
            else:
                reducer.stand_down()
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes in the block only add up, until one outside it is reduced."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def _current_reducer(self) -> Reducer:
        """A parameter may have been frozen or thawed, and one of a new type has a new leaf."""
        trained = self._trained_leaves()
        if self._reducer is None or trained != self._trained:
            if [each is None for each in trained] != [each is None for each in self._trained]:
                self._require_same_frozen()
            self._trained, self._reducer = trained, None
            self._reducer = Reducer(
                {name: each for name, each in self._named.items() if each.requires_grad},
                self.process_group,
                self._bucket_bytes,
                allow_unused=self.find_unused_parameters,
                overlap=self._overlap,
            )
        return self._reducer

    def _trained_leaves(self) -> list[object]:
        return [each._leaf if each._requires_grad else None for each in self._named.values()]

    def _require_same_frozen(self) -> None:
        here = [parameter.requires_grad for parameter in self._named.values()]
        dist.broadcast(on_first := tensor(here), group=self.process_group, group_src=0)
        if on_first.tolist() != here:
            ranks = f"{dist.get_global_rank(self.process_group, 0)} and {dist.get_rank()}"
            raise RuntimeError(f"DistributedDataParallel: ranks {ranks} froze different parameters")

    def _sync_buffers(self) -> None:
        self._buffers_may_differ = False
        sync_buffers(self.module, self.process_group)

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its own parameters."""
        return {
            **vars(self),
            "_reducer": None,
            "_trained": [each and True for each in self._trained],
        }


@no_grad()
def sync_buffers(module: Module, group: Group) -> None:
    """All take the first rank's, by one broadcast for each element type."""
    for alike in buckets(module.buffers(), math.inf):
        joined = cat([each.flatten() for each in alike])
        dist.broadcast(joined, group=group, group_src=0)
        if dist.get_rank(group):
            parts = joined.split([each.numel() for each in alike])
            for each, values in zip(alike, parts, strict=True):
                dispatch(_overwrite, each._array, values.view(each.shape)._array, each._version)


def _overwrite(buffer: Array, values: Array, version: Version) -> None:
    """Only a real change counts, since a graph may have saved the buffer."""
    if not np.array_equal(buffer, values):
        buffer[...] = values
        version.count += 1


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
