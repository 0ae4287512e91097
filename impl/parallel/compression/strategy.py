"""`Strategy`, the base class of data parallelism with a custom exchange, and its engine."""

import copy
import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.autograd.flat import FlatGradients
from impl.autograd.methods.conversion import to_device
from impl.autograd.tensor import wrap
from impl.compiler.compiled import RankStep
from impl.compiler.recording import Stretch
from impl.data.order import GlobalBatch
from impl.data.samples import Samples
from impl.distributed.groups import require_member
from impl.distributed.objects import all_reduce_states
from impl.parallel.arguments import require_one_dtype
from impl.parallel.base import Engine, ParallelConfig, TrainSpec
from impl.parallel.buckets import allocate_bucket
from impl.parallel.mesh import all_gather_stacked
from impl.parallel.objective import Sums
from impl.parallel.rank_state import RankState, mean
from impl.parallel.updates import clip, compiled_update, is_replayable, update
from impl.serialization.states import require_saveable


class Gradients(Mapping[str, Tensor]):
    """This rank's gradients by the parameter's name, as `Strategy.reduce` receives them.

    All are views of one vector, `flat`, so one collective can carry them. Assigning to an entry or
    to `flat` copies the values into that memory. The engine makes this object for you.

    Args:
        flat: The vector that holds all gradients, one after another.
        named: Each parameter's view of that vector.

    Examples:
        >>> from impl.parallel import Gradients
        >>> flat = impl.zeros(3)
        >>> gradients = Gradients(flat, {"weight": flat[:2], "bias": flat[2:]})
        >>> gradients["bias"] = impl.ones(1)
        >>> gradients.flat = gradients.flat + 1
        >>> {name: gradient.tolist() for name, gradient in gradients.items()}
        {'weight': [1.0, 1.0], 'bias': [2.0]}
    """

    def __init__(self, flat: Tensor, named: dict[str, Tensor]) -> None:
        self._flat, self._named = flat, named

    @property
    def flat(self) -> Tensor:
        """All gradients as one vector, in the same memory. Assigning to it copies the values in."""
        return self._flat

    @flat.setter
    def flat(self, values: Tensor) -> None:
        self._flat.copy_(values)

    def __getitem__(self, name: str) -> Tensor:
        return self._named[name]

    def __setitem__(self, name: str, values: Tensor) -> None:
        self._named[name].copy_(values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)


class Strategy(ParallelConfig):
    """Data parallelism with an exchange of your own: subclass it, and override `reduce` or `step`.

    Every rank has the full model and its own copy of the strategy. One training step is:

        forward and backward on this rank's slice of the batch
        strategy.reduce(gradients)
        clip the gradients, if max_grad_norm is set
        strategy.step(optimizer)

    Unless the strategy is `replayable`, the hooks run as ordinary Python at every step. They build
    no graph, and may call any collective.

    The trained parameters must have one dtype, and an unused one has a gradient of zero. Buffers
    are never exchanged, and the model that is evaluated and saved has their mean. The arguments of
    your `__init__` are the options that an experiment file can give.

    Attributes:
        state: This rank's dict, at first empty or as `__init__` left it. Checkpoints carry it, so
            it may hold only what `impl.save` takes. Other attributes are reset whenever training
            resumes.
        parameters: The parameters that are trained, by name.
        replicas_differ: Set it to True if ranks may end a step with different weights. Otherwise
            that is an error at the next checkpoint.
        deviation: Why a step differs from that of a single process. Set it to None to have the
            harness check parity with torch.
        replayable: Set it to True to have `reduce` compiled with the passes, so that its Python
            runs only while the step is recorded. It may then change the values of the tensors that
            `create_state` has made, but nothing else. Subclasses do not inherit this, and it has
            no effect if `step` is overridden.

    Examples:
        The ranks vote on each gradient's sign.

        >>> from impl.parallel import Stepper, Strategy
        >>> class MajorityVote(Strategy):
        ...     def reduce(self, gradients):
        ...         votes = gradients.flat.sign()
        ...         dist.all_reduce(votes)
        ...         gradients.flat = votes.sign()
        >>> def work(rank):
        ...     model = nn.Linear(2, 1, bias=False)
        ...     nn.init.zeros_(model.weight)
        ...     optimizer = impl.optim.SGD(model.parameters(), lr=0.5)
        ...     stepper = Stepper(model, optimizer, nn.MSELoss(), MajorityVote())
        ...     stepper.step(impl.eye(2), impl.tensor([[7.0], [-3.0]]))
        ...     return model.weight.tolist()
        >>> dist.spawn(work, nprocs=2)
        [[[0.5, -0.5]], [[0.5, -0.5]]]
    """

    state: dict[str, Any]
    parameters: dict[str, Tensor]
    replicas_differ = False
    deviation: str | None = "its hooks may change the step"
    replayable = False

    def create_state(self, gradients: Gradients) -> None:
        """Add to `state` whatever it still lacks, so that a `replayable` `reduce` need not.

        It is called before the first step and after each resume, but only if `reduce` is compiled.
        So begin `reduce` with a call of it too. The default does nothing.

        Args:
            gradients: What `reduce` will be given. Only the shapes and types mean anything yet.

        Examples:
            This strategy applies each mean one step late.

            >>> from impl.parallel import Stepper, Strategy
            >>> class Delayed(Strategy):
            ...     replayable = True
            ...
            ...     def create_state(self, gradients):
            ...         if not self.state:
            ...             self.state["last"] = impl.zeros_like(gradients.flat)
            ...
            ...     def reduce(self, gradients):
            ...         self.create_state(gradients)
            ...         dist.all_reduce(mean := gradients.flat.clone(), dist.ReduceOp.AVG)
            ...         gradients.flat = self.state["last"]
            ...         self.state["last"].copy_(mean)
            >>> def work(rank):
            ...     model = nn.Linear(1, 1, bias=False)
            ...     optimizer = impl.optim.SGD(model.parameters())
            ...     stepper = Stepper(model, optimizer, lambda y, t: (y * t).mean(), Delayed())
            ...     for step in range(5):
            ...         stepper.step(impl.ones(2, 1), impl.ones(2, 1) * step)
            ...     return stepper.gradients()["weight"].item()
            >>> dist.spawn(work, nprocs=2)
            [3.0, 3.0]
        """

    def reduce(self, gradients: Gradients) -> None:
        """Turn this rank's gradients, in place, into those that the optimiser is to use.

        The plain mean of the ranks' gradients is the batch's gradient, even if the batch divides
        unevenly. The default leaves that mean. An override must return nothing.

        Args:
            gradients: This rank's gradients.

        Examples:
            >>> from impl.parallel import Gradients, Strategy
            >>> def work(rank):
            ...     flat = impl.tensor([float(rank)])
            ...     Strategy().reduce(Gradients(flat, {"weight": flat}))
            ...     return flat.item()
            >>> dist.spawn(work, nprocs=2)
            [0.5, 0.5]
        """
        dist.all_reduce(gradients.flat, dist.ReduceOp.AVG)

    def step(self, optimizer: optim.Optimizer) -> None:
        """Update the weights from the reduced gradients. The default calls `optimizer.step()`.

        Args:
            optimizer: This rank's optimiser.

        Examples:
            This strategy keeps the weights from becoming negative.

            >>> from impl.parallel import Stepper, Strategy
            >>> class Projected(Strategy):
            ...     def step(self, optimizer):
            ...         optimizer.step()
            ...         for parameter in self.parameters.values():
            ...             parameter.copy_(parameter.clamp(min=0))
            >>> def work(rank):
            ...     model = nn.Linear(2, 1, bias=False)
            ...     nn.init.zeros_(model.weight)
            ...     optimizer = impl.optim.SGD(model.parameters(), lr=0.5)
            ...     stepper = Stepper(model, optimizer, nn.MSELoss(), Projected())
            ...     stepper.step(impl.eye(2), impl.tensor([[1.0], [-3.0]]))
            ...     return model.weight.tolist()
            >>> dist.spawn(work, nprocs=2)[0]
            [[0.5, 0.0]]
        """
        optimizer.step()

    def check(self, model: nn.Module, optimizer: optim.Optimizer, workers: int) -> None:
        """Raise ValueError for what this strategy cannot train, before any worker starts.

        The default requires trained parameters of one dtype. That is checked even if you override
        this.

        Args:
            model: The full model.
            optimizer: The optimiser of its parameters.
            workers: The number of ranks.

        Examples:
            >>> from impl.parallel import Strategy
            >>> model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).double())
            >>> Strategy().check(model, impl.optim.SGD(model.parameters()), workers=2)
            Traceback (most recent call last):
            ValueError: Strategy needs trained parameters of one type, and found ...
        """
        require_one_dtype(type(self).__name__, optimizer._parameters())

    def _build_engine(self, spec: TrainSpec) -> Engine:
        Strategy.check(self, spec.model, spec.optimizer, 1)  # An override may have skipped it.
        return _HookEngine(spec, self)


class _HookEngine(Engine):
    """Runs the full model on each rank, and calls a `Strategy`'s hooks after backward.

    A `replayable` strategy's `reduce` and the update are part of the compiled step. Otherwise,
    whichever of the two can be replayed is a compiled step of its own. Buffers are never exchanged,
    so each rank has its own.
    """

    def __init__(self, spec: TrainSpec, strategy: Strategy) -> None:
        super().__init__(spec)
        named = {name: param for name, param in self.trained.items() if param.requires_grad}
        self._original, self._named = strategy, named
        # Replicas that differ may step without communicating, so they pool no denominators.
        self._pools_sub_batches &= not strategy.replicas_differ
        parameters = list(named.values())
        bucket = allocate_bucket(parameters, require_member("Strategy", None))
        self._flat = FlatGradients(parameters, bucket)
        views = dict(zip(named, map(wrap, self._flat.slots), strict=True))
        self._gradients = Gradients(wrap(self._flat.flat), views)
        self._update = compiled_update(spec.compile, self.optimizer, self._max_grad_norm)
        is_offered = vars(type(strategy)).get("replayable") and _has_plain_step(strategy)
        self._replays_reduce = bool(is_offered and spec.compile)
        self._ends_in_step = self._replays_reduce and is_replayable(self.optimizer)
        own = self._strategy = self._fresh_strategy(None)
        # A compiled step's guards watch the arguments of these partial calls.
        self._replayed_reduce = RankStep(functools.partial(self._reduce, own, own.state))
        in_step = functools.partial(self._end_step, own, own.state, self.optimizer)
        self._step = self._build_local_step(
            self.model, spec, in_step if self._ends_in_step else None
        )

    def train_step(self, samples: Samples, batch: GlobalBatch) -> Sums:
        sums = self._run_local_step(self._step, samples, batch)
        if not self._ends_in_step:
            self._end_step(self._strategy, self._strategy.state, self.optimizer)
        return sums

    def repeat_step(self, samples: Samples, batches: GlobalBatch, sums: Sums) -> Stretch | None:
        if not self._ends_in_step:
            return None
        return self._repeat_local_step(self._step, samples, batches, sums)

    def _end_step(self, strategy: Strategy, state: Any, optimizer: optim.Optimizer) -> None:
        """Put all gradients in the one vector, reduce them, clip them and update the weights."""
        self._flat.gather()
        for leaf, slot in zip(self._flat.leaves, self._flat.slots, strict=True):
            leaf.grad = slot  # An unused parameter gets a gradient of zero.
        with impl.no_grad():
            if self._replays_reduce and not self._ends_in_step:
                self._replayed_reduce()
            else:
                self._reduce(strategy, state)
            if self._ends_in_step:
                update(optimizer, self._max_grad_norm)
            elif _has_plain_step(strategy):
                self._update()
            else:
                clip(optimizer, self._max_grad_norm)
                strategy.step(optimizer)

    def _reduce(self, strategy: Strategy, state: Any) -> None:
        """Call `reduce`. The strategy's `state` is an argument only so that guards find it."""
        if strategy.reduce(self._gradients) is not None:  # type: ignore[func-returns-value]
            raise TypeError("reduce must change the gradients in place, and return nothing")

    def evaluate(self, batches: Iterable[tuple[Samples, slice]]) -> tuple[int, Sums]:
        with self._averaged_replicas():
            return super().evaluate(batches)

    def predict(self, *inputs: Tensor) -> Any:
        with self._averaged_replicas():
            return super().predict(*inputs)

    def rank_state(self, state: Mapping[str, Any]) -> RankState:
        """Add this rank's local state: the strategy's `state`, and the tensors that may differ."""
        strategy = self._strategy
        require_saveable(strategy.state, f"{type(strategy).__name__}.state")
        if not strategy.replicas_differ:
            self._require_same_weights()
        local = {
            "kind": type(strategy).__name__,
            "trained": list(strategy.parameters),
            "state": strategy.state,
            "model": self._local_tensors(),
            "optimizer": state["optimizer"]["state"] if strategy.replicas_differ else {},
        }
        return super().rank_state(state)._replace(local=local)

    def load_rank_state(self, local: Mapping[str, Any] | None) -> None:
        """Start a fresh copy of the strategy, with the saved `state` if that still applies."""
        fresh, old = self._fresh_strategy(local), self._strategy
        if self._replays_reduce:  # The recordings stay valid only if the objects stay the same.
            fresh.parameters, fresh.state = old.parameters, _refilled(old.state, fresh.state)
            vars(old).clear()
            vars(old).update(vars(fresh))
        else:
            self._strategy = fresh

    def _fresh_strategy(self, local: Mapping[str, Any] | None) -> Strategy:
        """Return a copy of the strategy for this rank, with the `state` in `local` if it fits."""
        strategy = copy.deepcopy(self._original)
        strategy.parameters, strategy.state = dict(self._named), getattr(strategy, "state", {})
        # Where replicas differ, the state may hold weights that would undo a change to the model.
        is_stale = local and strategy.replicas_differ and local["is_model_changed"]
        if local and local["trained"] == list(self._named) and not is_stale:
            strategy.state = to_device(copy.deepcopy(local["state"]), self.device)
        if self._replays_reduce:
            with impl.no_grad():
                strategy.create_state(self._gradients)
        return strategy

    def _local_tensors(self) -> dict[str, Tensor]:
        """Return the model's tensors that may differ between ranks.

        Those are its buffers, and its parameters too if the strategy sets `replicas_differ`.
        """
        return {
            name: tensor.detach()
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if self._strategy.replicas_differ or not isinstance(tensor, nn.Parameter)
        }

    @contextmanager
    def _averaged_replicas(self) -> Iterator[None]:
        """Make the model the mean of the ranks' models during the block, as a checkpoint has it."""
        local = copy.deepcopy(self._local_tensors())
        if local:
            self.model.load_state_dict(all_reduce_states(local, mean), strict=False)
        try:
            yield
        finally:
            self.model.load_state_dict(local, strict=False)

    def _require_same_weights(self) -> None:
        """Raise RuntimeError if the ranks' weights differ, as only rank 0's would be saved."""
        weights = self._strategy.parameters.values()
        checksums = [zlib.crc32(x.detach().cpu().contiguous().numpy().data) for x in weights]
        ours = impl.tensor(zlib.crc32(repr(checksums).encode()))
        if (all_gather_stacked(ours) != ours).any():
            raise RuntimeError(
                f"{type(self._strategy).__name__} has left the ranks with different weights. "
                "If that is meant, give it the attribute replicas_differ = True."
            )


def _has_plain_step(strategy: Strategy) -> bool:
    """Tell whether a strategy's `step` is the default, which only takes the optimiser's step."""
    return getattr(strategy.step, "__func__", None) is Strategy.step


def _refilled(old: Any, new: Any) -> Any:
    """Return the values of the state `new`, in the dicts and tensors of `old` where they fit."""
    if type(old) is type(new) is dict:
        for key in old.keys() - new.keys():
            del old[key]
        old.update({key: _refilled(old.get(key), value) for key, value in new.items()})
        return old
    if type(old) is type(new) is Tensor and old._spec() == new._spec():
        old.data.copy_(new.data)
        return old
    return new
