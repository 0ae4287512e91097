"""The two classes that make a strategy, and how to write a new one.

A `ParallelConfig` holds a strategy's options. The driver checks it and sends it to every rank,
where it builds an `Engine`. The engine owns that rank's shard of the model and of each batch.
`Trainer`, `Stepper` and the harness call only the engine, and never ask which strategy it is.

To change only how gradients are exchanged, subclass `Strategy` instead. Otherwise:

1. Subclass `ParallelConfig` as a frozen dataclass, with fields as `options.py` describes. Refuse
   what it cannot train in `check`, and return the engine from `_build_engine`.
2. Subclass `Engine`. Its `__init__` arranges the ranks in `self.mesh`. If each rank runs every
   layer, make the passes with `_build_local_step`, and run them in `train_step` with
   `_run_local_step`. Then exchange the gradients, and update the weights.
3. If a rank keeps only a shard of a parameter, swap it into the optimiser with
   `sharding.replace_parameter`, and declare it in `model_shards` and `optimizer_shards`.
   Checkpoints, resizing and the parity check follow from those two. `data/zero1.py` does this.
4. To build it in, add a line to `registry.BY_NAME` and export it from `impl.parallel`. Experiment
   files then accept its name and its options.

Examples:
    This is data parallelism with one all-reduce for each parameter.

    >>> from impl.parallel import ParallelConfig, Stepper
    >>> from impl.parallel.base import Engine
    >>> from impl.parallel.updates import update
    >>> class AveragingEngine(Engine):
    ...     def __init__(self, spec):
    ...         super().__init__(spec)
    ...         self._step = self._build_local_step(self.model, spec)
    ...
    ...     def train_step(self, samples, batch):
    ...         sums = self._run_local_step(self._step, samples, batch)
    ...         for parameter in self.trained.values():
    ...             dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    ...         update(self.optimizer, self._max_grad_norm)
    ...         return sums
    >>> class Averaging(ParallelConfig):
    ...     def _build_engine(self, spec):
    ...         return AveragingEngine(spec)
    >>> def work(rank):
    ...     model = nn.Linear(2, 1, bias=False)
    ...     nn.init.zeros_(model.weight)
    ...     optimizer = impl.optim.SGD(model.parameters(), lr=0.5)
    ...     stepper = Stepper(model, optimizer, nn.MSELoss(), Averaging())
    ...     stepper.step(impl.eye(2), impl.tensor([[1.0], [3.0]]))
    ...     return model.weight.tolist()
    >>> dist.spawn(work, nprocs=2)
    [[[0.5, 1.5]], [[0.5, 1.5]]]
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.autograd.methods.conversion import to_device
from impl.backend import Array
from impl.compiler import CompiledStep
from impl.compiler.recording import Stretch
from impl.data.order import GlobalBatch
from impl.data.samples import Batch, Samples, Tensors, tensors_in
from impl.distributed.groups import require_member
from impl.distributed.objects import all_gather_states
from impl.distributed.world import initialized_world
from impl.generator import select_substream
from impl.parallel.arguments import model_device
from impl.parallel.buckets import sync_buffers
from impl.parallel.mesh import Mesh
from impl.parallel.objective import Objective, Sums, Weighting
from impl.parallel.options import check_option
from impl.parallel.rank_state import RankState
from impl.parallel.sharding import ShardingPlan, ShardSpec, unshard
from impl.parallel.step import LocalStep
from impl.pytree import map_leaves


@dataclass(frozen=True)
class TrainSpec:
    """What an engine trains, and how: the model, optimiser, objective, clipping and compiling.

    An engine does not synchronise the ranks' weights. Either they are equal already, or the caller
    loads a state into all ranks before the first step that counts.
    """

    model: nn.Module
    optimizer: optim.Optimizer
    objective: Objective
    max_grad_norm: float | None = None
    compile: bool = True


class Staleness(NamedTuple):
    """A number of updates, and by how many updates their gradients were out of date in all."""

    updates: int = 0
    total: int = 0


class ParallelConfig(ABC):
    """The base class of every strategy, and the type of the argument `strategy`.

    An instance holds only options, so it can be checked before any worker starts, and then be sent
    to the ranks. To write a strategy, subclass `Strategy`.

    Attributes:
        deviation: Why a step differs from the one that a single process would take, or None if it
            does not. The harness checks parity with torch only where it is None.

    Examples:
        >>> from impl.parallel import ParallelConfig, Pipeline, TopK
        >>> isinstance(Pipeline(), ParallelConfig), Pipeline().deviation
        (True, None)
        >>> TopK().deviation
        'it sends only the largest gradients'
    """

    deviation: str | None = None
    _splits_model = False  # Other packages ask through `splits_model`.
    _takes_any_samples = False  # And through `takes_any_samples`.

    def __post_init__(self) -> None:
        """Raise ValueError if an option has a value that its declaration does not accept."""
        # A subclass may redeclare a field just to change its default, so search the bases too.
        for cls in type(self).__mro__:
            for name, declared in vars(cls).get("__dataclass_fields__", {}).items():
                if "accepts" in declared.metadata:
                    check_option(declared, getattr(self, name))

    def check(self, model: nn.Module, optimizer: optim.Optimizer, workers: int) -> None:  # noqa: B027
        """Raise ValueError if this strategy cannot train the model on that many workers.

        It runs before any worker starts, and must not communicate.

        Args:
            model: The full model.
            optimizer: The optimiser of its parameters.
            workers: The number of ranks.
        """

    def _mp_size(self, workers: int) -> int:
        """Return how many ranks hold one replica of the model, in a job of `workers` ranks."""
        return 1

    @abstractmethod
    def _build_engine(self, spec: TrainSpec) -> "Engine":
        """Build this rank's engine. All ranks call this together, after `check` has passed."""


class Engine(ABC):
    """One rank's side of a strategy: it trains, evaluates and saves that rank's shard of the model.

    Every rank calls each method together, with the same arguments. The `Sums` that a method returns
    cover only this rank's samples, and each sample counts on exactly one rank, so the ranks' sums
    add up to the batch's. A subclass must write `train_step`. The other methods suit a model that
    is replicated or whose shards are declared.

    Args:
        spec: What to train.
        mp_size: How many ranks hold one replica of the model between them.

    Attributes:
        mesh: This rank's position among the replicas and within its own, and the groups for both.
        model_shards: By name, this rank's shard of each entry of the model's `state_dict`, or None
            if it has nothing of that entry. It has all of any entry that is not listed.
        optimizer_shards: The same for the parameters that the optimiser updates, and so for their
            gradients and their optimiser state.
        is_split: Whether the full state has to be gathered from several ranks.
        compiled: The compiled step, which counts its replays, or None if steps run eagerly.
        pace: What gives the steps their time, if the job has a `Compute`.
    """

    compiled: CompiledStep[..., Any] | None = None
    _broadcast_columns = slice(None)  # the columns of a batch that a replica's ranks all read

    def __init__(self, spec: TrainSpec, mp_size: int = 1) -> None:
        self.model, self.optimizer, self.objective = spec.model, spec.optimizer, spec.objective
        self._max_grad_norm, self.mesh = spec.max_grad_norm, Mesh(mp_size)
        self.device, self.pace = model_device(self.model), initialized_world().pace
        names: dict[Tensor, str] = {x: name for name, x in self.model.named_parameters()}
        self._trained_names = [names[parameter] for parameter in self.optimizer._parameters()]
        self.model_shards: dict[str, ShardSpec | None] = {}
        self.optimizer_shards: dict[str, ShardSpec | None] = {}
        self.is_split = mp_size > 1
        self._has_output = True  # False on a rank whose `_forward` gives only an activation
        # Whether the first replica has all of this rank's state, so that checkpoints skip it.
        self._is_redundant = self.mesh.dp_rank > 0
        # Whether a step adds up the gradients of several sub-batches.
        self._pools_sub_batches = self.mesh.dp_size > 1
        self._cached_weighting: tuple[Samples, Weighting] | None = None

    @abstractmethod
    def train_step(self, samples: Samples, batch: GlobalBatch) -> Sums:
        """Take one optimiser step on a global batch, and return this rank's sums.

        `batch` holds indices into `samples`, and `mesh.local_batch` gives this replica's.
        Afterwards the optimiser's parameters must still have the `.grad` that the step used.
        """

    def take_step(self, samples: Samples, batch: GlobalBatch, *key: int) -> Sums:
        """Call `train_step`, at this rank's `pace`. `key` tells the step from all others."""
        if not self.pace:
            return self.train_step(samples, batch)
        self.pace.begin(self._own_samples(batch), *key)
        sums = self.train_step(samples, batch)
        self.pace.end()
        return sums

    def end_interval(self) -> Staleness:
        """Bring ranks that run ahead of each other together, before anything but a further step.

        Return how stale this rank's updates have been since the last call.
        """
        return Staleness()

    def repeat_step(self, samples: Samples, batches: GlobalBatch, sums: Sums) -> Stretch | None:
        """Follow the `train_step` just taken with more, in one native call, if that is possible.

        Unlike the other methods, this need not be called by all ranks, nor take the same number of
        steps on each: to its peers, a stretch looks like so many calls of `train_step`. It may drop
        the gradients even if it takes no step, so call it only if another step is to follow.

        Args:
            samples: The data of that step.
            batches: The next global batches, one in each row. Only the first few may be taken.
            sums: This rank's sums so far.

        Returns:
            None if no step was taken, which is the default. Otherwise a `Stretch`, whose result is
            `sums` with those of its steps added.
        """
        return None

    def weighting(self, samples: Samples) -> Weighting:
        """Choose how the sub-batches of a batch of `samples` are weighted. All ranks choose alike.

        The first call for a data set reads its targets, and so waits for a GPU.
        """
        if self._cached_weighting is None or self._cached_weighting[0] is not samples:
            uneven = Weighting.POOLED if self._pools_sub_batches else Weighting.ALONE
            is_even = self.objective.weighs_evenly(samples)
            self._cached_weighting = samples, Weighting.EVEN if is_even else uneven
        return self._cached_weighting[1]

    def evaluate(self, batches: Iterable[tuple[Samples, slice]]) -> tuple[int, Sums]:
        """Score this replica's batches, and return this rank's count of samples and its sums."""
        mesh, objective = self.mesh, self.objective
        sync_buffers(self.model, mesh.dp_group)  # Checkpoints keep the first replica's buffers.
        select_substream(mesh.dp_rank)
        scored, sums = 0, objective.zeros(training=False)
        scorer = objective.scorer(training=False)
        with impl.no_grad():
            for samples, rows in batches:
                _, (*inputs, targets), count = self._take_batch(samples, rows)
                with Weighting.POOLED.logging() as log:
                    output = self._forward(*inputs)
                    score = scorer(output, targets, count, log) if self._has_output else None
                if score:
                    sums += objective.sums(score, count, training=False)
                    scored += count
        return scored, sums

    @impl.no_grad()
    def predict(self, *inputs: Tensor) -> Any:
        """Return the full model's output on every rank, without a graph."""
        return self._forward(*to_device(inputs, self.device))

    def apply_gradients(self) -> None:
        """Run only the optimiser's step, on the gradients that its parameters already have."""
        self.optimizer.step()

    @property
    def trained(self) -> dict[str, Tensor]:
        """The optimiser's parameters by name. A shard has the name of its full parameter."""
        return dict(zip(self._trained_names, self.optimizer._parameters(), strict=True))

    @property
    def sharding_plan(self) -> ShardingPlan:
        """This rank's shards of a state that has the keys "model" and "optimizer"."""
        shards = self.optimizer_shards
        by_index = {i: shards[name] for i, name in enumerate(self._trained_names) if name in shards}
        return {"model": self.model_shards, "optimizer": {"state": by_index}}

    def all_gather_state(self, state: Any, plan: ShardingPlan) -> Any:
        """Merge the ranks' shards of `state` into the full state, on the CPU of every rank."""
        if not self.is_split:
            return to_device(state, "cpu")
        shards = all_gather_states(None if self._is_redundant else ({0: state}, {0: plan}))
        return unshard(list(filter(None, shards)))[0]

    def rank_state(self, state: Mapping[str, Any]) -> RankState:
        """Return what a checkpoint needs from this rank, whose model and optimiser have `state`."""
        return RankState(None if self._is_redundant else state, self.sharding_plan)

    def load_rank_state(self, local: Mapping[str, Any] | None) -> None:  # noqa: B027
        """Restore the state that only this rank has, from `RankState.local`. None resets it."""

    @functools.cached_property
    def _local_parameters(self) -> list[Tensor]:
        """The parameters that this rank's model has, listed once because each step needs them."""
        return list(self.model.parameters())

    @functools.cached_property
    def _has_buffers(self) -> bool:
        return next(self.model.buffers(), None) is not None

    def _own_samples(self, batch: GlobalBatch) -> float:
        """Return how many of a batch's samples this rank's work amounts to, for its `pace`."""
        return self.mesh.local_batch(batch)[1] / self.mesh.dp_size / self.mesh.mp_size * len(batch)

    def _take_batch(self, samples: Samples, rows: Array | slice) -> Batch:
        """Fetch those rows of `samples`, so that all ranks of a replica get the same values.

        A data set may make its samples with any random generator, so the replica's first rank
        broadcasts what it has fetched. Samples that are stored as tensors need no broadcast.
        """
        batch = samples.take(rows)
        if self.mesh.mp_size == 1 or isinstance(samples, Tensors):
            return batch
        columns = map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, batch.columns)
        for tensor in tensors_in(columns[self._broadcast_columns]):
            dist.broadcast(tensor, group=self.mesh.mp_group, group_src=0)
        return batch._replace(columns=columns)

    def _build_local_step(
        self, model: nn.Module, spec: TrainSpec, update: Callable[[], None] | None = None
    ) -> LocalStep:
        """Build the forward and backward pass for `_run_local_step`, compiled if `spec` says so.

        `update`, if given, runs after backward and is compiled with it.
        """
        replicas = require_member("a strategy", self.mesh.dp_group)
        step = LocalStep(model, self.objective, spec.compile, update, replicas)
        self.compiled = step.compiled
        return step

    def _run_local_step(self, step: LocalStep, samples: Samples, batch: GlobalBatch) -> Sums:
        """Run forward and backward on this replica's slice of the batch, and return its sums.

        The loss is weighted so that the plain mean of the replicas' gradients is the batch's
        gradient.
        """
        rows, weight = self.mesh.local_batch(batch)
        self._drop_gradients()
        return step.run(self._take_batch(samples, rows), weight, self.weighting(samples))

    def _repeat_local_step(
        self, step: LocalStep, samples: Samples, batches: GlobalBatch, sums: Sums
    ) -> Stretch | None:
        """Do the work of `repeat_step`, where `train_step` is nothing but `_run_local_step`."""
        if not (step.may_repeat and type(samples) is Tensors):
            return None
        series, weight = self.mesh.local_batch(batches)
        self._drop_gradients()
        return step.repeat(samples.take(series[0]), series, weight, self.weighting(samples), sums)

    def _forward(self, *inputs: Tensor) -> Any:
        """Run this rank's part of the forward pass, for evaluation and prediction."""
        return self.model(*inputs)

    def _drop_gradients(self) -> None:
        """Set every gradient to None, even if its parameter is frozen or not in the optimiser."""
        for parameter in self._local_parameters:
            parameter._zero_grad(set_to_none=True)


def fewest_workers(config: ParallelConfig) -> int:
    """Return the fewest workers that a strategy can run on. It needs a multiple of that number."""
    return config._mp_size(1)


def count_replicas(config: ParallelConfig, workers: int) -> int:
    """Return how many copies of the model that many workers hold between them."""
    return workers // config._mp_size(workers)


def splits_model(config: ParallelConfig) -> bool:
    """Tell whether a strategy splits the model, which may then be too large for one rank."""
    return config._splits_model


def takes_any_samples(config: ParallelConfig) -> bool:
    """Tell whether a strategy may give any rank any sample, so that none can keep its own."""
    return config._takes_any_samples


def build_engine(config: ParallelConfig, spec: TrainSpec) -> Engine:
    """Check the strategy, and build this rank's engine. All ranks call this together.

    Afterwards the model and the optimiser may hold only this rank's shards.
    """
    config.check(spec.model, spec.optimizer, dist.get_world_size())
    return config._build_engine(spec)
