"""The schedule that follows a measured figure, and not the number of the step."""

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

from impl.autograd.tensor import Tensor
from impl.backend.dispatch import dispatch
from impl.backend.memory import is_array, on_host
from impl.optim.lr_scheduler.base import (
    LRScheduler,
    checked_choice,
    for_each_group,
    require_optimizer,
)
from impl.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """A schedule that multiplies the rate by `factor` whenever a figure has stopped improving.

    Give the figure to `step` after each epoch. `Trainer` does that itself, with the validation
    loss, or the training loss if there is no validation data. With `mode="max"` it takes the
    accuracy instead, or else its only metric.

    Args:
        optimizer: The optimiser whose rates are set.
        mode: "min" if a lower figure is better, and "max" if a higher one is.
        factor: The factor of each reduction, below 1.
        patience: How many steps in a row may bring no new best without a reduction.
        threshold: By how much a figure must beat the best one to count as better.
        threshold_mode: "rel" if `threshold` is a fraction of the best figure, and "abs" if not.
        cooldown: The number of steps after a reduction that do not count against `patience`.
        min_lr: The lowest rate, or a list with one for each parameter group.
        eps: A reduction by no more than this is left out.

    Examples:
        >>> from impl.optim.lr_scheduler import ReduceLROnPlateau
        >>> schedule = ReduceLROnPlateau(impl.optim.SGD([impl.ones(1)], lr=1.0), patience=1)
        >>> for loss in (3, 2, 2, 2, 1):
        ...     schedule.step(loss)
        ...     print(*schedule.get_last_lr(), end=" ")
        1.0 1.0 1.0 0.1 0.1
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        require_optimizer(optimizer)
        if not factor < 1:
            raise ValueError(f"factor must be below 1, got {factor}")
        self.optimizer, self.mode = optimizer, checked_choice("mode", mode, "min", "max")
        self.threshold_mode = checked_choice("threshold_mode", threshold_mode, "rel", "abs")
        self.factor, self.patience, self.threshold = factor, patience, threshold
        self.cooldown, self.eps = cooldown, eps
        self.min_lrs = for_each_group("min_lr", min_lr, optimizer)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._scaled_rates(1)

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Take the latest figure, a number or a tensor, and reduce the rates if that is due."""
        dispatch(self._judge, metrics._array if isinstance(metrics, Tensor) else float(metrics))

    def _judge(self, figure: Any) -> None:
        """Do the work of `step`. A compiled step calls this again, with each replay's figure."""
        figure = float(on_host(figure).item()) if is_array(figure) else figure
        sign = 1 if self.mode == "max" else -1
        margin, rates = sign * self.threshold, self._scaled_rates(1)
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        self.last_epoch, self.num_bad_epochs = self.last_epoch + 1, self.num_bad_epochs + 1
        if sign * figure > sign * bar:
            self.best, self.num_bad_epochs = figure, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            if len(self.min_lrs) != len(rates):  # A parameter group has been added.
                floor = self.min_lrs if self.default_min_lr is None else self.default_min_lr
                self.min_lrs = for_each_group("min_lrs", floor, self.optimizer)
            pairs = zip(rates, map(max, self._scaled_rates(self.factor), self.min_lrs), strict=True)
            rates = [new if old - new > self.eps else old for old, new in pairs]
        self._set_rates(rates)
