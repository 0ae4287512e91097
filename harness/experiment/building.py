"""Building the task, model, optimiser, schedule, strategy and link that a run's settings describe.

A function that takes `fw` serves both frameworks: `fw` is the module `impl` or `torch`. A model
that is for torch alone trains in our runs as it does in `Trainer`, behind `impl.interop`'s facades.
Torch is imported only for such a model.
"""

import functools
import importlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import impl
from harness.experiment.choices.base import Choice
from harness.experiment.choices.optimizers import Optimizer
from harness.experiment.choices.speeds import EmulatedLink, PacedCompute
from harness.experiment.choices.user_code import AlgorithmFile, ModelFile, StrategyFile, TaskFile
from harness.experiment.settings import Settings
from harness.tasks.base import Task
from harness.tasks.builtin import Classification, LanguageModel, Regression
from harness.tasks.data import TaskData
from impl import models
from impl.data import partitioning
from impl.distributed import Compute, Link
from impl.parallel import ParallelConfig
from impl.parallel.base import count_replicas
from impl.parallel.objective import Objective
from impl.parallel.registry import BY_NAME, resolve_strategy
from impl.train.config import LoopConfig
from impl.train.memory_limits import simulated_rank_bytes
from impl.train.sources.indexed import Partitioned
from impl.train.state import TrainState

_TASKS = {
    "classification": Classification,
    "regression": Regression,
    "language_model": LanguageModel,
}


def build_task(settings: Settings, data: TaskData | None = None) -> Task:
    """Build the run's task. Without `data`, it can only prepare some."""
    choice = settings.task
    make = choice.code.load() if isinstance(choice, TaskFile) else _TASKS[choice.name]
    if not isinstance(task := make(**choice.options()), Task):
        raise TypeError("it must be a subclass of harness.Task")
    if data:
        task.data = data
    return task


def build_model(fw: ModuleType, models: ModuleType, settings: Settings, data: TaskData) -> Any:
    """Seed the framework, and build the run's model from `models` or from the user's file.

    `models` is the module that has the built-in models of `fw`.
    """
    fw.manual_seed(settings.seed)
    choice = settings.model
    if isinstance(choice, ModelFile):
        model = choice.code.load()(fw, data.input_shape, data.num_classes)
    else:
        model = getattr(models, choice.name)(data.input_shape, data.num_classes, **choice.options())
    if not isinstance(model, fw.nn.Module):
        raise TypeError(
            f"it returned {type(model).__qualname__}, not a module of the "
            "framework that it was given. Build the model from its first argument, as in fw.nn"
        )
    settings.optimizer.freeze(model.parameters())
    return model


def our_engine(settings: Settings) -> ModuleType:
    """Return the framework that computes our runs of this model, which is mostly `impl`."""
    return importlib.import_module("torch") if settings.has_torch_model else impl


def own_generator(settings: Settings) -> AbstractContextManager[None]:
    """Return a context in which no other thread uses the generator of `our_engine`."""
    if not settings.has_torch_model:
        return nullcontext()
    from impl.interop.facades.process import seeded

    return seeded()


def build_our_model(settings: Settings, data: TaskData) -> Any:
    """Build the model that our runs train, and that both frameworks start from."""
    with own_generator(settings):
        return build_model(our_engine(settings), models, settings, data)


def build_schedule(fw: ModuleType, optimizer: Any, settings: Settings) -> Any:
    """Build the learning-rate schedule with any warm-up, or return None if the run has none.

    `plateau` is to be stepped on a loss, and any other schedule after each step of the optimiser.
    """
    choice, schedules = settings.lr_schedule, fw.optim.lr_scheduler
    if choice.name == "none":
        return None
    if choice.name == "plateau":
        return schedules.ReduceLROnPlateau(optimizer, **choice.options())
    if choice.name == "one_cycle":
        kind, peak = _stopping(schedules.OneCycleLR), settings.optimizer.lr
        return kind(optimizer, peak, settings.total_steps, cycle_momentum=False, **choice.options())
    warmup_steps, epoch_steps = choice.warmup_steps, settings.steps_per_epoch
    if choice.name == "cosine":
        steps = max(1, settings.total_steps - warmup_steps)
        main = schedules.CosineAnnealingLR(optimizer, steps, choice.eta_min)
    elif choice.name == "warm_restarts":
        period = choice.period or epoch_steps
        main = schedules.CosineAnnealingWarmRestarts(
            optimizer, period, choice.growth, choice.eta_min
        )
    elif choice.name == "step":
        main = schedules.StepLR(optimizer, choice.step_size or epoch_steps, choice.gamma)
    else:
        gamma = choice.gamma if choice.name == "exponential" else 1.0
        main = schedules.ExponentialLR(optimizer, gamma)
    if not warmup_steps:
        return main
    warm_up = schedules.LinearLR(optimizer, 1 / (warmup_steps + 1), total_iters=warmup_steps)
    return schedules.SequentialLR(optimizer, [warm_up, main], [warmup_steps])


@functools.cache
def _stopping(one_cycle: Any) -> Any:
    """Derive a `OneCycleLR` that stops at its end, where either framework's own would raise.

    The parity check and a timeline may take more steps than a short run has.
    """

    class OneCycleLR(one_cycle):  # type: ignore[misc]
        def step(self) -> None:
            if self.last_epoch < self.total_steps:
                super().step()

    return OneCycleLR


def build_optimizer(choice: Optimizer, parameters: Iterable[Any], fw: ModuleType = impl) -> Any:
    """Build the chosen optimiser for these parameters."""
    kind = getattr(fw.optim, choice.class_name)
    return kind(choice.groups(parameters), **choice.arguments())


def build_state(settings: Settings, data: TaskData) -> TrainState:
    """Build the model, optimiser and schedule of an `impl` run, before its first step."""
    fw, model = our_engine(settings), build_our_model(settings, data)
    optimizer = build_optimizer(settings.optimizer, model.parameters(), fw)
    parts = model, optimizer, build_schedule(fw, optimizer, settings), settings.seed
    if not settings.has_torch_model:
        return TrainState(*parts)
    from impl.interop.facades import torch_state

    return torch_state(*parts)


def build_objective(settings: Settings, task: Task, state: TrainState) -> Objective:
    """Build the loss and the metrics of an `impl` run. As in torch, no training batch is scored."""
    fw = our_engine(settings)
    if not settings.has_torch_model:
        return Objective(task.loss(fw), task.metrics(fw), metrics_in_training=False)
    from impl.interop.facades import torch_objective

    return torch_objective(state, task.loss(fw), task.metrics(fw), metrics_in_training=False)


def check_strategy(settings: Settings, data: TaskData) -> None:
    """Raise ValueError unless our strategy suits the model, the optimiser and the workers."""
    strategy, state = build_strategy(settings), build_state(settings, data)
    if settings.has_torch_model:
        from impl.interop.facades import require_strategy

        require_strategy(strategy)
    strategy.check(state.model, state.optimizer, settings.workers)


def build_strategy(settings: Settings) -> ParallelConfig:
    """Build the run's strategy from its options, be it built in or a class in the user's file."""
    choice, options = settings.strategy, settings.strategy.options()
    for option, value in choice:
        if isinstance(value, Optimizer):
            options[option] = functools.partial(build_optimizer, value)
    make = choice.code.load() if isinstance(choice, StrategyFile) else BY_NAME[choice.name]
    if not isinstance(config := make(**options), ParallelConfig):
        raise TypeError("it must be a subclass of impl.parallel.Strategy")
    return resolve_strategy(config, settings.shards)


def replicas_of(settings: Settings) -> int:
    """Return how many copies of the model the run's workers hold between them."""
    return count_replicas(build_strategy(settings), settings.workers)


def averaging_period(settings: Settings) -> int:
    """Return the steps after which the ranks have the same weights again, which is mostly 1."""
    return settings.strategy.options()["period"] if settings.strategy.name == "local_sgd" else 1


def build_partition(settings: Settings, data: TaskData) -> Partitioned | None:
    """Build the run's partition of its training samples, or return None if it has none."""
    if (choice := settings.partition).name == "none":
        return None
    partition = partitioning.BY_NAME[choice.name](**choice.options())
    return Partitioned.of(partition, data.train.labels[: settings.train_samples])


def build_algorithm(settings: Settings) -> Any:
    """Return the name of the run's all-reduce algorithm, or the user's function."""
    algorithm = settings.algorithm
    return algorithm.code.load() if isinstance(algorithm, AlgorithmFile) else algorithm


def build_link(settings: Settings) -> Link | None:
    """Build the run's emulated or simulated link, or return None if it has none."""
    return Link(**_given(settings.link)) if isinstance(settings.link, EmulatedLink) else None


def build_compute(settings: Settings) -> Compute | None:
    """Build the run's model of compute, or return None if ranks take their own time."""
    choice = settings.compute
    return Compute(**_given(choice)) if isinstance(choice, PacedCompute) else None


def _given(choice: Choice) -> dict[str, Any]:
    """Return a choice's options, without those that are left to their defaults."""
    return {name: value for name, value in choice.options().items() if value is not None}


def simulation_bytes(settings: Settings, data: TaskData) -> tuple[float, float]:
    """Estimate the memory that each of a run's simulated ranks needs, and that they share."""
    state, strategy = build_state(settings, data), build_strategy(settings)
    each = simulated_rank_bytes(state.model, state.optimizer, strategy, settings.workers)
    return each, data.nbytes(settings.workers)


def build_loop_config(settings: Settings, task: Task) -> LoopConfig:
    """Describe how long the run trains and when it evaluates, which both frameworks follow."""
    return LoopConfig(
        settings.total_epochs,
        settings.batch_size,
        task.evaluation_batch,
        pauses=[settings.checkpoint_every],
        max_steps=settings.steps,
        evaluate_every=settings.evaluate_every,
    )
