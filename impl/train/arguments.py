"""The checks on what a `Trainer` is given, made before any worker starts."""

import numbers
from collections.abc import Mapping
from typing import Any

from impl import nn, optim
from impl.data.samples import Samples
from impl.parallel.strategy import Metric, accuracy


def whole(name: str, value: Any, lowest: int = 1, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < lowest:
        raise ValueError(
            f"{name} must be a whole number, {lowest} or more{otherwise}, got {value!r}"
        )
    return int(value)


def require_trainable(model: Any, optimizer: Any, schedule: Any, loss_fn: Any) -> None:
    for name, value, kind in (
        ("model", model, nn.Module),
        ("optimizer", optimizer, optim.Optimizer),
    ):
        if not isinstance(value, kind):
            given = f"{type(value).__module__}.{type(value).__name__}"
            raise TypeError(f"{name} must be a rankwise {kind.__name__}, not {given}")
    if not set(optimizer._parameters()) <= set(model.parameters()):
        raise ValueError(
            "the optimiser has a parameter that is not in the model, so it would not be kept in "
            "step. Make it a member of the model."
        )
    if schedule is not None and getattr(schedule, "optimizer", None) is not optimizer:
        raise ValueError("schedule must be a learning-rate schedule of the same optimiser")
    if not callable(loss_fn) or isinstance(loss_fn, type):
        raise TypeError("loss_fn must be a function or a loss, such as nn.CrossEntropyLoss()")
    if (reduction := getattr(loss_fn, "reduction", "mean")) != "mean":
        raise ValueError(f'loss_fn must give a batch\'s mean, but its reduction is "{reduction}"')


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """From a dict, or from functions that go by their own names."""
    if not isinstance(metrics, Mapping):
        given = [metrics] if callable(metrics) or isinstance(metrics, str) else list(metrics)
        metrics = {
            x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__): x for x in given
        }
        if len(metrics) < len(given):
            raise ValueError("two metrics have one name. Give a dict of them.")
    named = {str(name): accuracy if x == "accuracy" else x for name, x in metrics.items()}
    for name, metric in named.items():
        if name == "loss" or not callable(metric):
            raise ValueError(
                f'the metric {name!r} must be "accuracy" or a function of the output and the '
                'targets, and cannot be named "loss"'
            )
    return named


def default_metrics(samples: Samples) -> dict[str, Metric]:
    """Accuracy, if the targets are classes."""
    is_real = samples.take(slice(0, 1)).tensors[-1].is_floating_point()
    return {} if is_real else {"accuracy": accuracy}
