"""The `sharded` strategy, ZeRO stage 1: data parallelism with a sharded optimiser.

A rank updates only its shard of the weights, so it keeps only that shard of the optimiser's state.
Gradients are reduce-scattered and weights all-gathered, which together move the bytes of one
all-reduce.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.autograd.flat import FlatGradients
from impl.compiler.recording import Stretch
from impl.data.order import GlobalBatch, local_slice
from impl.data.samples import Samples
from impl.distributed.groups import require_member
from impl.parallel.arguments import require_elementwise, require_one_dtype, require_untied_data
from impl.parallel.base import Engine, ParallelConfig, TrainSpec
from impl.parallel.buckets import flattened, sync_buffers, without_gradient
from impl.parallel.data.ddp import DDPEngine
from impl.parallel.objective import Sums
from impl.parallel.rank_state import RankState
from impl.parallel.sharding import ShardSpec, replace_parameter
from impl.parallel.updates import clip, is_replayable

_ROUND_ELEMENTS = 1 << 20  # per rank in one collective, which holds copies of what it is given


@dataclass(frozen=True)
class Sharded(ParallelConfig):
    """Data parallelism in which each rank keeps only its shard of the optimiser's state.

    Every rank has the full model and computes all gradients on its slice of the batch. It receives
    the mean of one shard of them, updates that shard of the weights, and sends it to the others. A
    step has the result of `ddp`, up to rounding. This is ZeRO stage 1, which torch offers as
    `ZeroRedundancyOptimizer`, but a shard may begin or end inside a parameter.

    It takes no arguments, and its name as a `strategy` is "sharded". The optimiser must work
    element by element, and its parameters must have one dtype and not share memory.

    Examples:
        >>> from impl.parallel import Stepper
        >>> def work(rank):
        ...     model = nn.Linear(3, 2)  # 6 weights and 2 biases
        ...     optimizer = impl.optim.Adam(model.parameters())
        ...     stepper = Stepper(model, optimizer, nn.MSELoss(), "sharded")
        ...     stepper.step(impl.ones(4, 3), impl.zeros(4, 2))
        ...     return sum(state["exp_avg"].numel() for state in optimizer.state.values())
        >>> dist.spawn(work, nprocs=2)
        [4, 4]
    """

    def check(self, model: nn.Module, optimizer: optim.Optimizer, workers: int) -> None:
        """Raise ValueError if this optimiser could not update the weights shard by shard."""
        require_elementwise("sharded", optimizer)
        require_untied_data("sharded", model)
        require_one_dtype("sharded", optimizer._parameters())

    def _build_engine(self, spec: TrainSpec) -> Engine:
        """Make this rank's engine. A single rank has nothing to shard."""
        return _Zero1Engine(spec) if dist.get_world_size() > 1 else DDPEngine(spec)


class _Zero1Engine(Engine):
    """The weights lie in one vector, and the gradients in another. Each rank owns one slice."""

    def __init__(self, spec: TrainSpec) -> None:
        super().__init__(spec)
        self.is_split, self._is_redundant = True, False
        named = {name: full for name, full in self.trained.items() if full.requires_grad}
        self._weights = flattened(named.values())
        gradients = impl.empty_like(self._weights)
        self._flat = FlatGradients(list(named.values()), gradients._array)
        self._gradient_rounds, self._weight_rounds = map(self._rounds, (gradients, self._weights))
        local = local_slice(len(self._weights), self.mesh.dp_rank, self.mesh.dp_size)
        # The optimiser gets a shard, possibly empty, instead of each full parameter.
        self._shard_gradients: dict[Tensor, Tensor] = {}  # each shard's view of the gradients
        self._shard_weights: dict[Tensor, Tensor] = {}  # and its view of the weights
        offset = 0
        for name, full in named.items():
            end, start = offset + full.numel(), max(local.start, offset)
            stop = max(min(local.stop, end), start)
            full.data = self._weights[offset:end].view(full.shape)
            shard_spec = ShardSpec(tuple(full.shape), None, start - offset, stop - offset)
            self.optimizer_shards[name] = shard_spec if stop > start else None
            shard = nn.Parameter(self._weights[start:stop])
            self._shard_gradients[shard] = gradients[start:stop]
            self._shard_weights[shard] = shard.data
            replace_parameter(self.optimizer, full, shard, self.optimizer_shards[name])
            offset = end
        self._ends_in_step = spec.compile and is_replayable(self.optimizer)
        for parameter, gradient in self._shard_gradients.items() if self._ends_in_step else ():
            parameter._as_leaf().slot = gradient._array  # or a recording would allocate another
        in_step = functools.partial(self._end_if_all_used, self.optimizer)
        self._local = self._build_local_step(
            self.model, spec, in_step if self._ends_in_step else None
        )

    def train_step(self, samples: Samples, batch: GlobalBatch) -> Sums:
        """Compute all gradients, average this rank's slice of them, and update the weights."""
        if self._has_buffers:
            sync_buffers(self.model, None)
        sums = self._run_local_step(self._local, samples, batch)
        if not self._has_ended():
            self._end_step()
        return sums

    def repeat_step(self, samples: Samples, batches: GlobalBatch, sums: Sums) -> Stretch | None:
        """Take a stretch of steps, if the compiled step is all that `train_step` has to run."""
        if self._has_buffers or not self._has_ended():
            return None
        return self._repeat_local_step(self._local, samples, batches, sums)

    def _has_ended(self) -> bool:
        """Tell whether the compiled step includes `_end_step`, once the passes have run.

        It does not if this rank has left a parameter unused, since the update then depends on
        whether a peer has used it.
        """
        return self._ends_in_step and not without_gradient(self._flat.leaves)

    def _end_if_all_used(self, optimizer: optim.Optimizer) -> None:
        """End the step within the compiled step, whose guards watch `optimizer`."""
        if self._has_ended():
            self._end_step()

    def _end_step(self) -> None:
        """Average this rank's slice of the gradients, clip them and apply them."""
        self._flat.gather()
        unused = without_gradient(self._flat.leaves)
        comm = require_member("sharded", None).communicator
        for chunks in self._gradient_rounds:
            arrays = [chunk._array for chunk in chunks]
            comm.reduce_scatter(arrays[comm.rank], arrays, dist.ReduceOp.AVG, flags=unused)
        # `unused` now has those that no rank used. With no gradient, the optimiser skips them.
        for index, (shard, gradient) in enumerate(self._shard_gradients.items()):
            shard.grad = gradient if index not in unused and len(shard) else None
        clip(self.optimizer, self._max_grad_norm, self._shard_gradients)
        self.apply_gradients()

    def apply_gradients(self) -> None:
        """Update this rank's slice of the weights, and gather the other ranks' slices."""
        self.optimizer.step()
        for shard, view in self._shard_weights.items():
            if shard._array is not view._array:  # a hand-written step has assigned to `.data`
                shard.data = view.copy_(shard.data)
        for chunks in self._weight_rounds:
            dist.all_gather(chunks, chunks[self.mesh.dp_rank])

    def rank_state(self, state: Mapping[str, Any]) -> RankState:
        """Return this rank's shard of the optimiser's state, and on the first rank the model's."""
        return super().rank_state({**state, "model": {}} if self.mesh.dp_rank else state)

    def _drop_gradients(self) -> None:
        """Set the gradients of the model and of the shards to None."""
        super()._drop_gradients()
        for shard in self._shard_gradients:
            shard._zero_grad(set_to_none=True)

    def _rounds(self, flat: Tensor) -> list[list[Tensor]]:
        """Cut every rank's slice of `flat` into chunks. Each round takes one chunk from each."""
        ranks = self.mesh.dp_size
        slices = [flat[local_slice(len(flat), rank, ranks)] for rank in range(ranks)]
        starts = range(0, len(slices[0]), _ROUND_ELEMENTS)
        return [[view[start : start + _ROUND_ELEMENTS] for view in slices] for start in starts]
