"""`Stepper`, which runs any strategy in a training loop that the user writes inside a rank."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.autograd.methods.conversion import to_device
from impl.data.samples import Tensors
from impl.distributed.objects import all_gather_states
from impl.generator import select_stream, temporary_generator
from impl.parallel.arguments import norm_limit, require_trainable
from impl.parallel.base import ParallelConfig, TrainSpec, build_engine
from impl.parallel.objective import LossFunction, Objective
from impl.parallel.rank_state import RankState, gather_state, require_same_strategy, scatter_state
from impl.parallel.registry import resolve_strategy
from impl.pytree import leaves, map_leaves


class Stepper:
    """Trains a model under any strategy, one step at a time, in a loop of your own.

    Every rank makes one, calls each method with the same arguments, and gets the same result. All
    ranks start from rank 0's weights. Afterwards `model` and `optimizer` may hold only this rank's
    shards, so ask the stepper for full weights and gradients. Torch has no such class.

    Args:
        model: The full model, on the device that it is to be trained on.
        optimizer: An optimiser of the model's parameters.
        loss_fn: A function of the output and the targets, which returns their mean loss, or a pair
            `(sum, denominator)`.
        strategy: A strategy's name, which takes its default options, or an instance.
        max_grad_norm: If given, gradients are clipped to this norm over the full model.
        compile: Whether to record the step and replay it, which is faster.

    Examples:
        >>> from impl.parallel import Stepper
        >>> def work(rank):
        ...     model = nn.Linear(2, 1, bias=False)
        ...     nn.init.zeros_(model.weight)
        ...     optimizer = impl.optim.SGD(model.parameters(), lr=0.5)
        ...     stepper = Stepper(model, optimizer, nn.MSELoss(), "sharded")
        ...     inputs, targets = impl.eye(2), impl.tensor([[1.0], [3.0]])
        ...     return [stepper.step(inputs, targets) for _ in range(3)]
        >>> dist.spawn(work, nprocs=2)
        [[5.0, 1.25, 0.3125], [5.0, 1.25, 0.3125]]
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        loss_fn: LossFunction,
        strategy: str | ParallelConfig = "ddp",
        *,
        max_grad_norm: float | None = None,
        compile: bool = True,
    ) -> None:
        require_trainable(model, optimizer, None, loss_fn)
        self._config = resolve_strategy(strategy)
        spec = TrainSpec(model, optimizer, Objective(loss_fn), norm_limit(max_grad_norm), compile)
        self._seed, self._steps = _sync_start(model), 0
        self._engine = build_engine(self._config, spec)
        self._initial_flags = self._requires_grad_flags()

    def step(self, *batch: Any) -> float:
        """Take one optimiser step on a global batch, and return its mean loss before the step.

        Args:
            *batch: The model's inputs and then the targets, in full on every rank. Each is a tensor
                with one row for each sample, or a tuple, list or dict of such tensors.

        Examples:
            The batch need not divide evenly among the ranks.

            >>> from impl.parallel import Stepper
            >>> def work(rank):
            ...     model = nn.Linear(1, 1)
            ...     stepper = Stepper(model, impl.optim.SGD(model.parameters()), nn.MSELoss())
            ...     batch = impl.ones(3, 1), impl.full((3, 1), 5.0)
            ...     return stepper.step(*batch) > stepper.step(*batch)
            >>> dist.spawn(work, nprocs=2)
            [True, True]
        """
        tensors = list(leaves(batch))
        are_tensors = len(batch) > 1 and all(isinstance(x, Tensor) and x.ndim for x in tensors)
        if not (are_tensors and len(set(map(len, tensors))) == 1 and len(tensors[0])):
            raise ValueError("step takes inputs and targets, as tensors of one length above 0")
        if self._requires_grad_flags() != self._initial_flags:
            raise RuntimeError(
                "add, freeze or thaw parameters before the Stepper is made, not after"
            )
        columns = map_leaves(lambda tensor: tensor.detach().contiguous(), batch)
        samples = Tensors(*columns).to(self._engine.device)
        with self._step_stream():
            sums = self._engine.take_step(samples, np.arange(len(samples)), self._seed, self._steps)
        self._engine.end_interval()
        self._steps += 1
        return sums.loss_over_ranks()

    def predict(self, *inputs: Tensor) -> Any:
        """Return the full model's output on every rank, without a graph.

        The model stays in the mode that it is in, so call `model.eval()` first if you mean that.

        Args:
            *inputs: The model's inputs, the same on every rank.

        Examples:
            >>> from impl.parallel import Stepper
            >>> def work(rank):
            ...     model = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 3))
            ...     optimizer = impl.optim.SGD(model.parameters())
            ...     stepper = Stepper(model, optimizer, nn.MSELoss(), "pipeline")
            ...     return tuple(stepper.predict(impl.ones(5, 2)).shape)
            >>> dist.spawn(work, nprocs=2)
            [(5, 3), (5, 3)]
        """
        with self._step_stream(same_on_all_ranks=True):
            return self._engine.predict(*inputs)

    def gradients(self) -> dict[str, Tensor]:
        """Return copies of the full gradients that the last step used, by the parameter's name.

        A parameter without a gradient is left out. Under `LocalSGD` they are this rank's gradients.

        Examples:
            >>> from impl.parallel import Stepper
            >>> def work(rank):
            ...     model = nn.Linear(2, 1, bias=False)
            ...     nn.init.zeros_(model.weight)
            ...     optimizer = impl.optim.SGD(model.parameters())
            ...     stepper = Stepper(model, optimizer, nn.MSELoss(), "sharded")
            ...     stepper.step(impl.eye(2), impl.tensor([[1.0], [3.0]]))
            ...     return stepper.gradients()["weight"].tolist()
            >>> dist.spawn(work, nprocs=2)[0]
            [[-1.0, -3.0]]
        """
        engine = self._engine
        grads = {name: parameter.grad for name, parameter in engine.trained.items()}
        local = {name: grad.clone() for name, grad in grads.items() if grad is not None}
        return to_device(engine.all_gather_state(local, engine.optimizer_shards), engine.device)

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the full model's `state_dict` on the CPU, for an unsplit model.

        Examples:
            >>> from impl.parallel import Stepper
            >>> def work(rank):
            ...     model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
            ...     optimizer = impl.optim.SGD(model.parameters())
            ...     stepper = Stepper(model, optimizer, nn.MSELoss(), "pipeline")
            ...     return list(model.state_dict()), list(stepper.state_dict())
            >>> dist.spawn(work, nprocs=2)[1]
            (['1.weight'], ['0.weight', '1.weight'])
        """
        return self._gather_state({"state": {}})["model"]

    def checkpoint(self) -> dict[str, Any]:
        """Return everything that `restore` needs, on any number of ranks. `impl.save` can store it.

        It has the weights, the optimiser's and the strategy's state, and the position in the random
        streams. It does not have a learning-rate schedule, so save that yourself.

        Examples:
            >>> from impl.parallel import Stepper
            >>> def work(rank):
            ...     model = nn.Linear(2, 2)
            ...     stepper = Stepper(model, impl.optim.Adam(model.parameters()), nn.MSELoss())
            ...     stepper.step(impl.eye(2), impl.eye(2))
            ...     return stepper.checkpoint()["steps"]
            >>> dist.spawn(work, nprocs=2)
            [1, 1]
        """
        full = self._gather_state(self._engine.optimizer.state_dict())
        kinds = {"optimizer": type(self._engine.optimizer).__name__}
        return full | {"kinds": kinds, "seed": self._seed, "steps": self._steps}

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. On the same number of ranks, later steps repeat to the bit.

        Args:
            checkpoint: What `checkpoint` returned, the same on every rank.

        Raises:
            ValueError: If it is no checkpoint, or has the state of another optimiser or strategy.

        Examples:
            >>> from impl.parallel import Stepper
            >>> def work(rank):
            ...     model = nn.Linear(2, 2)
            ...     stepper = Stepper(model, impl.optim.Adam(model.parameters()), nn.MSELoss())
            ...     saved = stepper.checkpoint()
            ...     first = stepper.step(impl.eye(2), impl.eye(2))
            ...     stepper.restore(saved)
            ...     return stepper.step(impl.eye(2), impl.eye(2)) == first
            >>> dist.spawn(work, nprocs=2)
            [True, True]
        """
        if missing := {"model", "optimizer", "kinds", "seed", "steps"} - checkpoint.keys():
            raise ValueError(f"this is no checkpoint: it lacks {', '.join(sorted(missing))}")
        engine = self._engine
        saved, kind = checkpoint["kinds"]["optimizer"], type(engine.optimizer).__name__
        if saved != kind:
            raise ValueError(f"the checkpoint's optimizer is {saved}, but this one is {kind}")
        full = require_same_strategy(self._config, to_device(checkpoint, "cpu"))
        # The other ranks' plans are not known here. Their entries are only views, and are dropped.
        local = scatter_state(full, [engine.sharding_plan] * dist.get_world_size())[dist.get_rank()]
        engine.model.load_state_dict(local["model"])
        engine.optimizer.load_state_dict(local["optimizer"])
        engine.load_rank_state(local["strategy"])
        self._seed, self._steps = local["seed"], local["steps"]

    def _gather_state(self, optimizer: dict[str, Any]) -> dict[str, Any]:
        """Merge the ranks' models, and their `optimizer` states, into one full state."""
        state = {"model": self._engine.model.state_dict(), "optimizer": optimizer}
        gathered = all_gather_states(self._engine.rank_state(state))
        return gather_state([RankState(*fields) for fields in gathered])

    def _requires_grad_flags(self) -> list[bool]:
        """List `requires_grad` of every parameter, to notice one being added, frozen or thawed."""
        parameters = *self._engine.model.parameters(), *self._engine.optimizer._parameters()
        return [parameter.requires_grad for parameter in parameters]

    @contextmanager
    def _step_stream(self, same_on_all_ranks: bool = False) -> Iterator[None]:
        """Draw random numbers in the block from a stream fixed by the seed, the step and the rank.

        The user may have left the ranks' generators in any state, but some strategies need equal
        draws.
        """
        with temporary_generator(0):
            select_stream(self._seed, self._steps, 0 if same_on_all_ranks else dist.get_rank())
            yield


def _sync_start(model: nn.Module) -> int:
    """Broadcast rank 0's parameters and buffers, and return a seed that rank 0 has drawn."""
    seed = impl.randint(2**62, ())
    for tensor in (*model.parameters(), *model.buffers(), seed):
        dist.broadcast(tensor, 0)
    return int(seed)
