"""Data parallelism: a full replica on every rank, with gradients averaged during backward."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import impl.distributed as dist
from impl.autograd.methods.conversion import to_device
from impl.autograd.mode import is_grad_enabled
from impl.autograd.tensor import Tensor
from impl.backend import gpus
from impl.compiler.recording import Stretch
from impl.creation import tensor
from impl.data.order import GlobalBatch
from impl.data.samples import Samples
from impl.devices import Device, device
from impl.distributed.groups import Group, require_member, spans_hosts
from impl.distributed.world import count_samples, spend
from impl.nn import Module
from impl.optim import Optimizer
from impl.parallel.base import Engine, ParallelConfig, TrainSpec
from impl.parallel.buckets import sync_buffers
from impl.parallel.data.reducer import Reducer
from impl.parallel.objective import Sums
from impl.parallel.updates import is_replayable, update
from impl.pytree import leaves

_BUCKET_MB = 25
_OVERLAPPED_BUCKET_MB = 4


class DistributedDataParallel(Module):
    """Wraps a model so that `backward` averages its gradients over the ranks.

    All replicas start from the first rank's weights. After a forward pass through the wrapper and
    its backward pass, each `.grad` is the plain mean over the ranks, whatever their batch sizes:

        grad = (grad_0 + ... + grad_(W-1)) / W

    Each step starts with the first rank's buffers. Unlike torch's, the wrapper notices parameters
    that are frozen or thawed between steps, and has neither `join` nor communication hooks.

    Args:
        module: The model. It is `self.module`, so the keys of `state_dict` start with "module.".
        device_ids: A list of the one GPU that the model is on. Inputs are then moved there.
        output_device: If given, it must be that GPU too.
        dim: Ignored, since a rank has one device and its inputs are not split.
        broadcast_buffers: False leaves each rank its own buffers.
        init_sync: False skips the broadcast at the start, for replicas that are equal already.
        process_group: The ranks to average over. The default is all of them.
        bucket_cap_mb: The most MiB that one all-reduce carries. The default is 25, or 4 across
            hosts, where buckets are sent while backward still runs.
        find_unused_parameters: Lets a rank leave parameters out of a step, which is otherwise an
            error. One that no rank has used keeps no gradient. Unlike in torch, this takes no
            extra collective.
        gradient_as_bucket_view: Ignored, since gradients always lie in their buckets.
        static_graph: Has the effect of `find_unused_parameters`.
        forward_sync_buffers: Whether steps start with the first rank's buffers. The default is
            `broadcast_buffers`. It does not affect the broadcast at the start.

    Examples:
        >>> def work(rank):
        ...     model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        ...     model(impl.tensor([[2.0 + 2 * rank]])).sum().backward()
        ...     return model.module.weight.grad.item()
        >>> dist.spawn(work, nprocs=2)
        [3.0, 3.0]
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device = None,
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
        self._input_device = _named_gpu(module, device_ids, output_device)
        if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
            raise ValueError(f"bucket_cap_mb must be 0 or more, got {bucket_cap_mb}")
        self._named = dict(module.named_parameters())
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError("DistributedDataParallel needs a parameter that requires grad")
        self.module = module
        self._group: Group = process_group
        self.find_unused_parameters = find_unused_parameters or static_graph
        self.require_backward_grad_sync = True
        # Overlapping the all-reduce with backward pays only across a network. On one host it is
        # work for the same cores. On a GPU it takes its turn in the queue, or would stall that.
        is_on_gpu = any(parameter.is_cuda for parameter in self._named.values())
        self._overlap = spans_hosts(self.process_group) and not is_on_gpu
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
        """The group over which gradients are averaged."""
        return require_member("DistributedDataParallel", self._group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, and arrange for the backward pass to average its gradients."""
        if self._buffers_may_differ:
            self._sync_buffers()
        if self._input_device:
            args, kwargs = to_device((args, kwargs), self._input_device)
        count_samples(len(x) for x in _tensors_in((args, kwargs)) if x.ndim)
        group = self.process_group
        needs_averaging = is_grad_enabled() and group.size() > 1
        if needs_averaging and self.require_backward_grad_sync and self._syncs_buffers:
            self._buffers_may_differ = True
        calls_before, output = group.communicator.sequence, self.module(*args, **kwargs)
        if needs_averaging:
            reducer = self._current_reducer()
            if self.require_backward_grad_sync:
                has_communicated = group.communicator.sequence > calls_before
                reducer.expect_backward(_tensors_in(output), has_communicated)
            else:
                reducer.reset()
        if is_grad_enabled() and not (needs_averaging and self.require_backward_grad_sync):
            spend()  # Otherwise the reducer does that, as backward goes on.
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let the gradients of forward passes in the block add up locally, without averaging.

        The backward pass of the first forward pass after the block averages the sum.
        """
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def _current_reducer(self) -> Reducer:
        """Return the reducer, after making a new one if the trained parameters have changed.

        A parameter may have been frozen or thawed, and one with a new dtype has a new leaf.
        """
        trained = self._trained_leaves()
        if self._reducer is None or trained != self._trained:
            if [leaf is None for leaf in trained] != [leaf is None for leaf in self._trained]:
                self._require_same_frozen()
            self._trained, self._reducer = trained, None
            self._reducer = Reducer(
                {name: param for name, param in self._named.items() if param.requires_grad},
                self.process_group,
                self._bucket_bytes,
                allow_unused=self.find_unused_parameters,
                overlap=self._overlap,
            )
        return self._reducer

    def _trained_leaves(self) -> list[object]:
        """Return each parameter's leaf in the autograd graph, or None for a frozen one."""
        return [param._leaf if param._requires_grad else None for param in self._named.values()]

    def _require_same_frozen(self) -> None:
        """Raise RuntimeError unless this rank has frozen the same parameters as the first."""
        here = [parameter.requires_grad for parameter in self._named.values()]
        dist.broadcast(on_first := tensor(here), group=self.process_group, group_src=0)
        if on_first.tolist() != here:
            ranks = f"{dist.get_global_rank(self.process_group, 0)} and {dist.get_rank()}"
            raise RuntimeError(f"DistributedDataParallel: ranks {ranks} froze different parameters")

    def _sync_buffers(self) -> None:
        """Take the first rank's buffers."""
        self._buffers_may_differ = False
        sync_buffers(self.module, self.process_group)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the reducer and the leaves out of a copy, which makes its own when it runs."""
        trained = [leaf and True for leaf in self._trained]
        return {**vars(self), "_reducer": None, "_trained": trained}


class DDP(ParallelConfig):
    """Plain data parallelism, the strategy "ddp": every rank trains a full replica.

    Each takes a slice of the batch, and all apply the mean of their gradients. It has no options.
    """

    def _build_engine(self, spec: TrainSpec) -> Engine:
        """Make this rank's engine."""
        return DDPEngine(spec)


class DDPEngine(Engine):
    """Trains a replica under `DistributedDataParallel`.

    Tensor parallelism derives from it, and splits each replica over `mp_size` ranks.
    """

    def __init__(self, spec: TrainSpec, mp_size: int = 1) -> None:
        super().__init__(spec, mp_size)
        mesh, sharded = self.mesh, self._shard_model()
        replica = DistributedDataParallel(
            self.model, init_sync=False, process_group=mesh.dp_group, find_unused_parameters=True
        )
        self._update = functools.partial(
            update, self.optimizer, spec.max_grad_norm, sharded, mesh.mp_group
        )
        self._updates_in_step = is_replayable(self.optimizer)
        in_step = self._update if self._updates_in_step else None
        self._local = self._build_local_step(replica, spec, in_step)

    def train_step(self, samples: Samples, batch: GlobalBatch) -> Sums:
        """Run the passes on this replica's slice of the batch, and update the weights."""
        sums = self._run_local_step(self._local, samples, batch)
        if not self._updates_in_step:
            self._update()
        return sums

    def repeat_step(self, samples: Samples, batches: GlobalBatch, sums: Sums) -> Stretch | None:
        """Take a stretch of steps, if the compiled step is all that `train_step` has to run."""
        if not (self._updates_in_step and self._local.may_repeat):
            return None
        methods = (getattr(x, "__func__", x) for x in (self.train_step, self.optimizer.zero_grad))
        if list(methods) != [DDPEngine.train_step, Optimizer.zero_grad]:  # One has been overridden.
            return None
        return self._repeat_local_step(self._local, samples, batches, sums)

    def _drop_gradients(self) -> None:
        """Clear the gradients through the optimiser, as a plain training loop does."""
        self.optimizer.zero_grad()

    def _shard_model(self) -> Collection[Tensor] | None:
        """Shard the model's layers and return the shards. Here the model stays as it is."""
        return None


def _named_gpu(
    module: Module, device_ids: Sequence[Device] | None, output: Device
) -> device | None:
    """Return the GPU that the arguments name, if any, after checking that the model is on it."""
    if not device_ids and output is None:
        return None
    if len(device_ids or ()) != 1 or not all(param.is_cuda for param in module.parameters()):
        raise ValueError("device_ids names the one GPU that the model is on. Move it there first.")
    named = {gpus.resolved(gpu) for gpu in (*(device_ids or ()), output) if gpu is not None}
    if len(devices := named | {param.device for param in module.parameters()}) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"device_ids, output_device and the model must agree, but have {listed}")
    return devices.pop()


def _tensors_in(output: Any) -> Iterator[Tensor]:
    """Yield the tensors in a model's output, also those in any mapping or in a dataclass."""
    for item in leaves(output):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, Mapping):
            yield from _tensors_in(list(item.values()))
        elif dataclasses.is_dataclass(item):
            yield from _tensors_in([getattr(item, x.name) for x in dataclasses.fields(item)])
