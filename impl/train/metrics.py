"""The metrics that a `Trainer` is given, or chooses."""

from collections.abc import Mapping
from typing import Any

from impl.data.samples import Samples
from impl.parallel.objective import Metric, accuracy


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
