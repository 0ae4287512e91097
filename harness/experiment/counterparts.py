"""Choosing what torch runs for each of our strategies: its own counterpart, or else plain DDP.

The choice is made from our model before any worker starts, so that torch splits a model just where
we do, and so that runs with the same reference share one torch run.
"""

import json
from typing import Any, NamedTuple

from harness.experiment.building import build_our_model, build_strategy, check_strategy
from harness.experiment.choices.base import Choice
from harness.experiment.choices.strategies import DDP, BuiltInStrategy, Counterpart
from harness.experiment.labels import Columns
from harness.experiment.settings import Settings
from harness.tasks.data import TaskData
from impl import nn
from impl.parallel import (
    LocalSGD,
    ParallelConfig,
    Pipeline,
    PowerSGD,
    RowLinear,
    Strategy,
    TensorParallel,
)
from impl.parallel.base import count_replicas
from impl.parallel.pipeline.partition import stages_of
from impl.parallel.registry import BY_NAME
from impl.parallel.tensor.plan import Plan

# Torch's own names for the counterparts, by our strategy's name.
NAMES = {
    "ddp": "DDP",
    "sharded": "ZeroRedundancyOptimizer",
    "pipeline": "pipelining",
    "tensor": "parallelize_module",
    "fp16": "fp16_compress_hook",
    "powersgd": "powerSGD_hook",
    "local_sgd": "PeriodicModelAverager",
}
ALONE = "one process"  # what the results call torch on one worker, where it needs no strategy
SPLITTING = ("pipeline", "tensor")
# These take the step of plain DDP in both frameworks, so each side's parity is checked against it.
EXACT = ("sharded", *SPLITTING)
# These take another step, but the same in both frameworks, so ours is checked against torch's.
ALIKE = ("fp16", "local_sgd")
# These cannot be checked, for the reason given.
UNLIKE = {"powersgd": "torch's hook starts from other random factors"}

# A Linear layer outside any pair is split only if it has this share of the parameters. For a small
# one, gathering the output would cost torch more than the split saves.
_LONE_SHARE = 0.1


class NoCounterpartError(Exception):
    """Torch cannot run a strategy. The message says why, and completes "plain DDP, since"."""


class Reference(NamedTuple):
    """The strategy of a torch run, and the reason if it is ddp in place of the one asked for."""

    strategy: Choice
    why_plain: str | None = None


def for_torch(settings: Settings, data: TaskData) -> Reference:
    """Choose the strategy that torch runs under a cell's settings."""
    try:
        return Reference(_counterpart(settings, data))
    except NoCounterpartError as reason:
        return Reference(DDP, str(reason))


def reference_name(columns: Columns) -> str:
    """Name what a torch run with these settings uses, such as "ZeroRedundancyOptimizer"."""
    return NAMES.get(columns["strategy"], "unknown") if columns["workers"] != 1 else ALONE


def sends_less(name: str) -> bool:
    """Say whether a built-in strategy gives up the step of plain DDP, to send fewer bytes."""
    return name in BY_NAME and issubclass(BY_NAME[name], Strategy)


def arguments_for(config: ParallelConfig, model: nn.Module, workers: int) -> dict[str, Any]:
    """Return the options of the reference's class for a strategy that `NAMES` has.

    Raises:
        NoCounterpartError: If torch's API cannot do what the strategy does with this model.
    """
    parts = workers // count_replicas(config, workers)
    if isinstance(config, Pipeline | TensorParallel) and parts == 1:
        raise NoCounterpartError("the model is not split")
    if isinstance(config, Pipeline):
        balance = list(map(len, stages_of(model, parts, config.balance)))
        return {
            "balance": balance,
            "micro_batches": config.micro_batches,
            "schedule": config.schedule,
        }
    if isinstance(config, TensorParallel):
        return {"parts": parts, **_tensor_layout(model, parts)}
    if isinstance(config, PowerSGD):
        if any(parameter.ndim == 0 for parameter in model.parameters()):
            raise NoCounterpartError("torch's hook cannot take a parameter without dimensions")
        return {"rank": config.rank}
    if isinstance(config, LocalSGD):
        if config.outer:
            raise NoCounterpartError("torch has no outer optimiser")
        return {"period": config.period}
    return {}


def _counterpart(settings: Settings, data: TaskData) -> Choice:
    """Return the counterpart of a cell's strategy, or raise NoCounterpartError."""
    ours = settings.strategy
    if ours.name == "ddp":
        return DDP
    if not isinstance(ours, BuiltInStrategy) or ours.name not in NAMES:
        raise NoCounterpartError("torch has nothing like it")
    if settings.workers == 1:
        raise NoCounterpartError("torch runs no strategy on one worker")
    if ours.name in SPLITTING and settings.device != "cpu":
        raise NoCounterpartError("the reference splits models only on the CPU")
    if ours.name in SPLITTING and settings.has_torch_model:
        raise NoCounterpartError("the split is read from our model, and this one is torch's alone")
    try:  # Only our cells are validated, and the sweep may have none with these settings.
        config = build_strategy(settings)
        if not settings.has_torch_model:
            check_strategy(settings, data)
    except ValueError as error:
        raise NoCounterpartError(str(error)) from None
    arguments = json.dumps(arguments_for(config, build_our_model(settings, data), settings.workers))
    return Counterpart(name=ours.name, ours=ours, arguments=arguments)


def _tensor_layout(model: nn.Module, parts: int) -> dict[str, Any]:
    """Describe our split of a model by the names of its layers, and of its counts of heads."""
    plan, paths = Plan(model, parts), {module: path for path, module in model.named_modules()}
    if other := next((layer for layer in plan.cuts if type(layer) is not nn.Linear), None):
        raise NoCounterpartError(f"torch's tensor parallelism cannot split {type(other).__name__}")
    regions = [region for each in plan.regions.values() for region in each]
    if uneven := next((region.units for region in regions if region.units % parts), None):
        raise NoCounterpartError(f"torch cannot split {uneven} features or heads evenly by {parts}")
    paired = {layer for region in regions for layer in region.cuts}
    layers, least = {}, _LONE_SHARE * _size(model)
    for layer, cut in plan.cuts.items():
        if layer in paired:
            layers[paths[layer]] = "rowwise" if cut.kind is RowLinear else "colwise", cut.packs
        elif cut.size % parts == 0 and _size(layer) >= least:
            layers[paths[layer]] = "gathered", 1
    if not layers:
        raise NoCounterpartError(f"the model has no large Linear layer that divides by {parts}")
    heads = [f"{paths[owner]}.{name}" for region in regions for owner, name in region.heads]
    return {"layers": layers, "heads": list(dict.fromkeys(heads))}


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
