"""The losses that measure how far predicted values are from their targets."""

import warnings

from impl.autograd.methods.operands import array_of
from impl.autograd.tensor import Tensor
from impl.nn.losses.base import _Loss, reduce


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the squared differences of `input` and `target`, averaged by default.

    `reduction` is `"mean"`, `"sum"` or `"none"`. Unequal shapes are broadcast, with a warning.
    torch's `weight` is not supported.

    Examples:
        >>> F.mse_loss(impl.tensor([1.0, 3.0]), impl.zeros(2)).item()
        5.0
    """
    return reduce(_difference("mse_loss", input, target).square(), reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Return the absolute differences of `input` and `target`, averaged by default.

    `reduction` is `"mean"`, `"sum"` or `"none"`. Unequal shapes are broadcast, with a warning.
    torch's `weight` is not supported.
    """
    return reduce(_difference("l1_loss", input, target).abs(), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1) -> Tensor:
    """Return a loss that is quadratic for differences up to `delta`, and linear beyond.

    `nn.HuberLoss` has the formula and the other arguments. torch's `weight` is not supported.
    """
    if not delta > 0:
        raise RuntimeError(f"huber_loss: delta must be above 0, got {delta}")
    return reduce(_huber(_difference("huber_loss", input, target).abs(), delta), reduction)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1
) -> Tensor:
    """Return `l1_loss` with its corner rounded off, for differences up to `beta`.

    `nn.SmoothL1Loss` has the formula and the other arguments.
    """
    if not beta >= 0:
        raise RuntimeError(f"smooth_l1_loss: beta must be 0 or more, got {beta}")
    distance = _difference("smooth_l1_loss", input, target).abs()
    return reduce(_huber(distance, beta) / beta if beta else distance, reduction)


def _difference(function: str, input: Tensor, target: Tensor) -> Tensor:
    """Return `input - target`, and warn the loss's caller if their shapes differ."""
    if array_of(input, function).shape != array_of(target, function).shape:
        warnings.warn(
            f"{function}: the target's shape {target.shape} is not the input's {input.shape}. "
            "They are broadcast, which is seldom what is meant.",
            stacklevel=3,
        )
    return input - target


def _huber(distance: Tensor, delta: float) -> Tensor:
    """Return `distance**2 / 2` up to `delta`, continued as a straight line beyond it."""
    slope = distance.clamp(max=delta)
    return slope * (distance - slope * 0.5)


class MSELoss(_Loss):
    """The mean squared error, the usual loss for regression.

        loss = (input - target) ** 2

    torch's `size_average` and `reduce` are not supported.

    Args:
        reduction: `"mean"` or `"sum"` over all elements, or `"none"` for each element's loss.

    Shape:
        - Input and target: any one shape. Unequal shapes are broadcast, with a warning.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> nn.MSELoss()(impl.tensor([1.0, 3.0]), impl.zeros(2)).item()
        5.0
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the squared error of the predictions in `input` against `target`."""
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The mean absolute error, a regression loss on which outliers weigh less than on `MSELoss`.

        loss = abs(input - target)

    torch's `size_average` and `reduce` are not supported.

    Args:
        reduction: `"mean"` or `"sum"` over all elements, or `"none"` for each element's loss.

    Shape:
        - Input and target: any one shape. Unequal shapes are broadcast, with a warning.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> nn.L1Loss()(impl.tensor([1.0, -3.0]), impl.zeros(2)).item()
        2.0
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the absolute error of the predictions in `input` against `target`."""
        return l1_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """A regression loss that is quadratic for small errors, and linear for outliers.

        d = abs(input - target)
        loss = d**2 / 2 if d < delta else delta * (d - delta / 2)

    Args:
        reduction: `"mean"` or `"sum"` over all elements, or `"none"` for each element's loss.
        delta: The error at which the loss becomes linear. It must be above 0.

    Shape:
        - Input and target: any one shape. Unequal shapes are broadcast, with a warning.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> nn.HuberLoss("none", delta=2)(impl.tensor([1.0, 5.0]), impl.zeros(2)).tolist()
        [0.5, 8.0]
    """

    def __init__(self, reduction: str = "mean", delta: float = 1) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the predictions in `input` against `target`."""
        return huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """The absolute error with its corner rounded off. It is `HuberLoss` divided by `beta`.

        d = abs(input - target)
        loss = d**2 / (2 * beta) if d < beta else d - beta / 2

    torch's `size_average` and `reduce` are not supported.

    Args:
        reduction: `"mean"` or `"sum"` over all elements, or `"none"` for each element's loss.
        beta: The error at which the loss becomes linear. With 0, this is `L1Loss`.

    Shape:
        - Input and target: any one shape. Unequal shapes are broadcast, with a warning.
        - Output: a single value, or with `"none"` that shape.

    Examples:
        >>> nn.SmoothL1Loss(reduction="none")(impl.tensor([0.5, 5.0]), impl.zeros(2)).tolist()
        [0.125, 4.5]
    """

    def __init__(self, *, reduction: str = "mean", beta: float = 1) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the predictions in `input` against `target`."""
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)
