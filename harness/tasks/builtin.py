"""The built-in tasks: classification, regression and language modelling."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

import impl
from harness.tasks.base import Measure, Task
from harness.tasks.data import IGNORED, Array, TaskData
from impl.data.labelled import Scale, Split

_EVALUATION_TOKENS = 4096  # Scoring many more at once is no faster, and takes more memory.


class Classification(Task):
    """The task of giving each sample a class. The loss is cross-entropy, and the metric accuracy.

    The model returns a logit for each class, in its second dimension. Labels of -100 are padding,
    and count in neither figure.

    Examples:
        >>> import harness
        >>> class Smoothed(harness.Classification):
        ...     def loss(self, fw):
        ...         return fw.nn.CrossEntropyLoss(label_smoothing=0.1)
        >>> list(Smoothed().metrics(impl))
        ['accuracy']
    """

    reads = "classes"

    def loss(self, fw: ModuleType) -> Measure:
        """Return the mean cross-entropy."""
        return fw.nn.CrossEntropyLoss()

    def metrics(self, fw: ModuleType) -> Mapping[str, Measure]:
        """Return `accuracy`, the share of labels whose class has the highest logit."""
        return {"accuracy": lambda logits, y: ((logits.argmax(1) == y).sum(), (y != IGNORED).sum())}

    def check_output(self, output: Any, targets: Any) -> None:
        """Raise unless the output has a logit for each class."""
        batch, *positions = targets.shape
        _require_logits(output, (batch, self.data.num_classes, *positions), class_dim=1)


class Regression(Task):
    """The task of predicting numbers. The loss is the mean squared error, and the metric `rmse`.

    The targets are standardised by the training part, so that one learning rate suits any units.
    The model's output and the loss are in those standard units, and `rmse` is in the targets' own.

    Examples:
        >>> import harness
        >>> class Robust(harness.Regression):
        ...     def loss(self, fw):
        ...         return fw.nn.L1Loss()
        >>> Robust().finish("rmse", 9.0)
        3.0
    """

    reads = "numbers"

    def prepare(self, data: TaskData) -> TaskData:
        """Standardise the targets, and keep their mean and deviation as `data.target_scale`."""
        labels = data.train.labels
        mean, std = labels.mean(0, np.float64), labels.std(0, np.float64)
        scale = Scale(mean, np.where(std > 0, std, 1))
        train, test = (
            Split(part.inputs, ((part.labels - scale.mean) / scale.std).astype(np.float32))
            for part in (data.train, data.test)
        )
        remark = "The model predicts standardised targets, and RMSE is in their own units."
        description = f"{data.description} {remark}"
        return replace(data, train=train, test=test, target_scale=scale, description=description)

    def loss(self, fw: ModuleType) -> Measure:
        """Return the mean squared error of the standardised targets."""
        return fw.nn.MSELoss()

    def metrics(self, fw: ModuleType) -> Mapping[str, Measure]:
        """Return the mean squared error in the targets' own units, whose root is `rmse`."""
        scale = self.data.target_scale
        std = fw.tensor(scale.std if scale else 1.0, dtype=fw.float64)
        return {"rmse": lambda output, y: (((output - y) * std.to(y.device)) ** 2).mean()}

    def finish(self, metric: str, mean: float) -> float:
        """Take the root for `rmse`."""
        return math.sqrt(mean) if metric == "rmse" else mean

    def check_output(self, output: Any, targets: Any) -> None:
        """Raise unless the output has the targets' shape. Broadcasting would hide a difference."""
        if (shape := _shape_of(output)) != tuple(targets.shape):
            raise ValueError(f"it must return predictions {tuple(targets.shape)}, not {shape}")


class LanguageModel(Task):
    """The task of predicting each next character of a text. The metric is `perplexity`.

    The text is cut into windows that do not overlap, so an epoch is one pass over it. The model
    maps int64 tokens (batch, context) to logits (batch, context, vocabulary). The loss is the
    cross-entropy for each token, and the perplexity is its exponential.

    Args:
        context: The number of characters in a window.

    Examples:
        >>> import harness, math
        >>> round(harness.LanguageModel(context=8).finish("perplexity", math.log(65)))
        65
    """

    reads = "text"
    context = 64

    def __init__(self, context: int = context) -> None:
        self.context, self.evaluation_batch = context, max(1, _EVALUATION_TOKENS // context)

    def prepare(self, data: TaskData) -> TaskData:
        """Cut a text into windows. Tokens that are in windows already stay as they are."""
        if data.train.inputs.ndim > 1:
            return data
        if len(data.test.labels) < self.context:
            raise ValueError(
                f"the test part of the text has {len(data.test.labels)} characters to predict, "
                f"which is less than a window of {self.context}. Give a longer text, or a shorter "
                "context"
            )
        train, test = (
            Split(self._windows(part.inputs), self._windows(part.labels))
            for part in (data.train, data.test)
        )
        remark = f"They make {len(train.labels)} and {len(test.labels)} windows of {self.context}."
        return replace(data, train=train, test=test, description=f"{data.description} {remark}")

    def loss(self, fw: ModuleType) -> Measure:
        """Return the mean cross-entropy of the tokens."""
        return _TokenLoss(fw, weighs_evenly=not (self.data.train.labels == IGNORED).any())

    def metrics(self, fw: ModuleType) -> Mapping[str, Measure]:
        """Return the mean cross-entropy of the tokens, whose exponential is `perplexity`."""
        return {"perplexity": functools.partial(_token_cross_entropy, fw)}

    def finish(self, metric: str, mean: float) -> float:
        """Take the exponential for `perplexity`."""
        with np.errstate(over="ignore"):  # A diverging run's perplexity is infinite.
            return float(np.exp(mean)) if metric == "perplexity" else mean

    def check_output(self, output: Any, targets: Any) -> None:
        """Raise unless the output has a logit for each token of the vocabulary at each position."""
        _require_logits(output, (*targets.shape, self.data.num_classes), class_dim=targets.ndim)

    def _windows(self, tokens: Array) -> Array:
        """Cut tokens into rows of `context`, leaving out the few that fill no row."""
        return tokens[: len(tokens) // self.context * self.context].reshape(-1, self.context)


@dataclass(frozen=True)
class _TokenLoss:
    """A language model's loss. If `weighs_evenly`, ranks need not exchange their token counts."""

    fw: ModuleType
    weighs_evenly: bool

    def __call__(self, logits: Any, targets: Any) -> Any:
        return _token_cross_entropy(self.fw, logits, targets)


def _token_cross_entropy(fw: ModuleType, logits: Any, targets: Any) -> Any:
    """Return the mean cross-entropy of logits that have the vocabulary in their last dimension."""
    return fw.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _require_logits(output: Any, expected: tuple[int, ...], class_dim: int) -> None:
    """Raise unless the output has the expected shape, or that shape with more classes."""
    shape = _shape_of(output)
    trimmed = tuple(
        min(size, expected[dim]) if dim == class_dim else size for dim, size in enumerate(shape)
    )
    if trimmed != expected:
        raise ValueError(f"it must return logits {expected}, not {shape}")


def _shape_of(output: Any) -> tuple[int, ...]:
    """Return the shape of a model's output, or raise TypeError if that is not one tensor."""
    if not isinstance(output, impl.Tensor):
        raise TypeError(f"it must return one tensor, not {type(output).__name__}")
    return tuple(output.shape)
