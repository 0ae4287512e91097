"""Trying an experiment's task, model, strategy and algorithm before any worker starts.

A fault then shows as bad input with the line to fix, and not as a failed run.
"""

import re
from collections.abc import Mapping
from numbers import Real
from types import ModuleType
from typing import Any

import impl
from harness.errors import InputError
from harness.experiment.building import (
    build_optimizer,
    build_our_model,
    build_partition,
    build_state,
    build_task,
    check_strategy,
    our_engine,
    own_generator,
    replicas_of,
    simulation_bytes,
)
from harness.experiment.choices.models import GPT, MLP
from harness.experiment.choices.user_code import AlgorithmFile, ModelFile, UserFile
from harness.experiment.counterparts import Reference, for_torch
from harness.experiment.located import Located, quoted
from harness.experiment.settings import Settings
from harness.experiment.sources import trying
from harness.tasks.base import BETTER, METRIC_NAME, Direction, Task
from harness.tasks.data import TaskData
from impl.distributed.check_algorithm import AlgorithmError, try_algorithm
from impl.distributed.simulation.hosting import MAX_RANKS, require_room
from impl.pytree import map_leaves
from impl.torch_objects import from_torch, is_torch

_SAMPLES = 3

Metrics = dict[str, Direction | None]


class Trials:
    """Tries each combination only once. Every method raises InputError for a fault.

    `is_local` says that the workers will run on this machine, whose memory is then the limit.
    """

    def __init__(self, *, is_local: bool) -> None:
        self._is_local = is_local
        self._tried: set[tuple[Any, ...]] = set()
        self._metrics: dict[str, Metrics] = {}  # by `Settings.data_name`
        self._models: dict[tuple[ModelFile, str], ModelFile] = {}
        self._references: dict[tuple[Any, ...], Reference] = {}

    def metrics(self) -> Metrics:
        """Return the metrics of all the tasks that were tried, and then the loss."""
        merged = {name: way for each in self._metrics.values() for name, way in each.items()}
        return dict(sorted(merged.items(), key=lambda item: item[0] == "loss"))

    def try_algorithm(self, choice: AlgorithmFile, workers: int, where: str) -> None:
        """Check that a user's all-reduce algorithm works on this number of workers."""
        if self._is_new(choice, workers):
            with trying("algorithm", choice, where):
                try:
                    try_algorithm(choice.code.load(), quoted(choice.name), workers)
                except AlgorithmError as error:
                    raise InputError(where, error.summary) from None

    def with_model_kind(self, settings: Settings, data: TaskData, where: str) -> Settings:
        """Note in the settings whether a user's model is for torch alone."""
        if not isinstance(choice := settings.model, ModelFile):
            return settings
        if (key := (choice, settings.data_name)) not in self._models:
            with trying("model", choice, where):
                built = choice.code.load()(impl, data.input_shape, data.num_classes)
            self._models[key] = choice.model_copy(update={"is_torch": is_torch(built, "Module")})
        return settings.model_copy(update={"model": self._models[key]})

    def try_task(self, settings: Settings, data: TaskData, where: str) -> Metrics:
        """Check the task's loss and metrics, and return which way each of them improves."""
        if self._is_new(settings.data_name, fw := our_engine(settings)):
            with trying("task", settings.task, where):
                metrics = _checked_metrics(build_task(settings, data), fw)
                for name, way in self.metrics().items():
                    if metrics.get(name, way) != way:
                        raise ValueError(f"another task's {name} improves the other way")
            self._metrics[settings.data_name] = metrics
        return self._metrics[settings.data_name]

    def try_model(self, settings: Settings, data: TaskData, values: Mapping[str, Located]) -> None:
        """Run the model, and then the task's loss and metrics, on a few samples."""
        choice, where = settings.model, values["model"].where
        settings = _with_small_model(settings)
        if not self._is_new(settings.model, settings.data_name):
            return
        task, fw = build_task(settings, data), our_engine(settings)
        inputs = fw.from_numpy(data.standardise(data.train.inputs[:_SAMPLES]))
        targets = fw.tensor(data.train.labels[:_SAMPLES])
        has_tokens = not inputs.is_floating_point()
        if isinstance(choice, GPT) and not has_tokens:
            raise InputError(where, "gpt needs tokens. Give task: language_model, and a text.")
        if has_tokens and not isinstance(choice, GPT | ModelFile):
            remedy = "Give model: gpt" if task.reads == "text" else "Convert them to floats"
            remedy += ", or give a model of your own."
            raise InputError(where, f"{choice.name} cannot take inputs of {inputs.dtype}. {remedy}")
        with trying("model", choice, where), own_generator(settings):
            model = build_our_model(settings, data)
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise ValueError("it has no parameter to train")
            output = model.eval()(inputs)
            task.check_output(*map_leaves(from_torch, (output, targets)))
        with trying("task", settings.task, values["task"].where):
            for name, measure in {"loss": task.loss(fw), **task.metrics(fw)}.items():
                with fw.set_grad_enabled(name == "loss"):
                    _check_result(name, measure(output, targets), fw)

    def try_optimizer(self, settings: Settings, data: TaskData, where: str) -> None:
        """Check that the optimiser takes the model's parameters. `where` locates the model."""
        settings = _with_small_model(settings)
        if self._is_new(settings.model, settings.data_name, settings.optimizer.name):
            with trying("model", settings.model, where):
                parameters = build_our_model(settings, data).parameters()
                build_optimizer(settings.optimizer, parameters, our_engine(settings))

    def try_bridge(self, settings: Settings, data: TaskData, values: Mapping[str, Located]) -> None:
        """Check that our runs can train a model that is for torch alone."""
        if settings.device != "cpu":
            raise values["device"].error(
                f"{quoted(settings.model.name)} is for torch alone, and impl trains such a model "
                "only on the CPU. Give device: cpu, or framework: torch."
            )
        if self._is_new("bridge", settings.model, settings.data_name):
            with trying("model", settings.model, values["model"].where):
                build_state(settings, data)

    def try_strategy(self, settings: Settings, data: TaskData, where: str) -> None:
        """Check that the strategy can be built, and suits the model, optimiser and workers."""
        choice = settings.strategy
        context = settings.model, settings.data_name, settings.optimizer, settings.workers
        is_plain = choice.name == "ddp" and not settings.shards
        if is_plain or not self._is_new(choice, settings.shards, *context):
            return
        with trying("strategy", choice, where):
            try:
                check_strategy(settings, data)
            except ValueError as error:
                if isinstance(choice, UserFile):
                    raise
                raise InputError(where, f"{str(error).removesuffix('.')}.") from None

    def try_room(self, settings: Settings, data: TaskData, where: str) -> None:
        """Check that a simulated run's ranks are within the limit, and fit in a local worker."""
        context = settings.model, settings.data_name, settings.optimizer, settings.strategy
        is_known = self._is_local or settings.workers > MAX_RANKS
        if is_known and self._is_new("room", settings.workers, *context):
            try:
                require_room(settings.workers, *simulation_bytes(settings, data))
            except ValueError as error:
                raise InputError(where, f"{error}.") from None

    def with_counterpart(self, settings: Settings, data: TaskData) -> Settings:
        """Replace the strategy of a torch run with torch's counterpart of it, or else with ddp."""
        context = settings.model, settings.data_name, settings.workers, settings.device
        key = settings.strategy, settings.optimizer.name, *context
        if key not in self._references:
            self._references[key] = for_torch(settings, data)
        return settings.model_copy(update={"strategy": self._references[key].strategy})

    def replacements(self) -> list[str]:
        """Describe each strategy that `with_counterpart` has replaced with ddp, and say why."""
        reasons = {(key[0].name, x.why_plain): x for key, x in self._references.items()}
        return [f"plain DDP in place of {name}, since {why}" for name, why in reasons if why]

    def try_partition(self, settings: Settings, data: TaskData, where: str) -> None:
        """Check that any partition suits the labels, the workers and the other settings."""
        try:
            if partitioned := build_partition(settings, data):
                if settings.shards:
                    raise ValueError(
                        "a partition depends on the number of workers, so give no shards"
                    )
                partitioned.check(replicas_of(settings))
        except ValueError as error:
            raise InputError(where, f"{error}.") from None

    def _is_new(self, *trial: Any) -> bool:
        """Say whether this combination is yet to be tried, and remember it."""
        is_new = trial not in self._tried
        self._tried.add(trial)
        return is_new


def _with_small_model(settings: Settings) -> Settings:
    """Drop the hidden layers of the built-in `mlp`, which may be huge and suit any data."""
    if not isinstance(settings.model, MLP):
        return settings
    return settings.model_copy(update={"model": MLP(name="mlp", hidden=())})


def _checked_metrics(task: Task, fw: ModuleType) -> Metrics:
    """Raise unless the task gives functions under usable names. Return which way each improves."""
    loss, metrics = task.loss(fw), task.metrics(fw)
    if not (
        callable(loss) and isinstance(metrics, Mapping) and all(map(callable, metrics.values()))
    ):
        raise TypeError("loss must return a function (output, targets), and metrics a dict of such")
    if isinstance(loss, fw.nn.Module) and any(x.requires_grad for x in loss.parameters()):
        raise ValueError(
            "its loss has parameters, which would not be trained. Put them in the model"
        )
    for name in metrics:
        if name in ("loss", "samples") or not re.fullmatch(METRIC_NAME, str(name)):
            raise ValueError(
                f"a metric cannot be named {name!r}. Use up to 40 letters, digits and underscores, "
                "and neither loss nor samples"
            )
    for name, way in task.better.items():
        if name not in metrics or way not in ("higher", "lower"):
            raise ValueError(
                f'better must map metrics to "higher" or "lower", not {name} to {way!r}'
            )
    better = BETTER | dict(task.better)
    return {name: better.get(name) for name in (*metrics, "loss")}


def _check_result(name: str, result: Any, fw: ModuleType) -> None:
    """Raise unless a loss or a metric has returned one number, or a sum and its denominator."""
    numbers = result if isinstance(result, tuple) and len(result) == 2 else (result,)
    for number in numbers:
        is_tensor = isinstance(number, fw.Tensor)
        if not (number.numel() == 1 if is_tensor else isinstance(number, Real)):
            found = f"a tensor {tuple(number.shape)}" if is_tensor else type(number).__name__
            raise TypeError(f"its {name} must return a mean or (sum, denominator), not {found}")
    if name == "loss" and not getattr(numbers[0], "requires_grad", False):
        raise TypeError("its loss must return a tensor that has a gradient")
