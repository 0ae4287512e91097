"""The schedules that multiply the rate by a factor which depends on the step."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from impl.optim.lr_scheduler.base import LRScheduler, checked_positive
from impl.optim.optimizer import Optimizer

Factor = Callable[[int], float]


class LambdaLR(LRScheduler):
    """A schedule that multiplies the base rate by your own function of the step.

        lr = base_lr * lr_lambda(t)

    `state_dict` saves the attributes of a callable object, but nothing of a plain function.

    Args:
        optimizer: The optimiser whose rates are set.
        lr_lambda: A function from the step to a factor, or one such function for each group.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import LambdaLR
        >>> schedule = LambdaLR(impl.optim.SGD([impl.ones(1)], lr=1.0), lambda t: 1 / (1 + t))
        >>> schedule.step()
        >>> schedule.get_last_lr()
        [0.5]
    """

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        groups = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * groups if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != groups:
            raise ValueError(f"got {len(self.lr_lambdas)} functions for {groups} parameter groups")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return each group's base rate times its function's factor for this step."""
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's progress, and the attributes of any callable objects."""
        states = [None if inspect.isroutine(f) else dict(vars(f)) for f in self.lr_lambdas]
        return {**super().state_dict(), "lr_lambdas": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the schedule's progress, and the attributes of any callable objects."""
        super().load_state_dict(state_dict)
        for factor, state in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if state is not None:
                vars(factor).update(state)


class StepLR(LRScheduler):
    """A schedule that multiplies the rate by `gamma` once every `step_size` steps.

        lr = base_lr * gamma ** (t // step_size)

    Args:
        optimizer: The optimiser whose rates are set.
        step_size: The number of steps between two changes.
        gamma: The factor of each change.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import StepLR
        >>> schedule = StepLR(impl.optim.SGD([impl.ones(1)], lr=1.0), step_size=2, gamma=0.5)
        >>> for _ in range(5):
        ...     print(*schedule.get_last_lr(), end=" ")
        ...     schedule.step()
        1.0 1.0 0.5 0.5 0.25
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = checked_positive("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the current rates, times `gamma` if another `step_size` steps have passed."""
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled_rates(self.gamma if is_due else 1)


class MultiStepLR(LRScheduler):
    """A schedule that multiplies the rate by `gamma` at each of the given steps.

        lr = base_lr * gamma ** (the number of milestones <= t)

    Args:
        optimizer: The optimiser whose rates are set.
        milestones: The steps at which the rate changes. One that is listed twice counts twice.
        gamma: The factor of each change.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import MultiStepLR
        >>> schedule = MultiStepLR(impl.optim.SGD([impl.ones(1)], lr=1.0), [1, 4], gamma=0.5)
        >>> for _ in range(5):
        ...     print(*schedule.get_last_lr(), end=" ")
        ...     schedule.step()
        1.0 0.5 0.5 0.5 0.25
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the current rates, times `gamma` for each milestone at this step."""
        return self._scaled_rates(self.gamma ** self.milestones.count(self.last_epoch))


class ExponentialLR(LRScheduler):
    """A schedule that multiplies the rate by `gamma` at every step.

        lr = base_lr * gamma ** t

    Args:
        optimizer: The optimiser whose rates are set.
        gamma: The factor of each step.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import ExponentialLR
        >>> schedule = ExponentialLR(impl.optim.SGD([impl.ones(1)], lr=1.0), gamma=0.5)
        >>> for _ in range(3):
        ...     print(*schedule.get_last_lr(), end=" ")
        ...     schedule.step()
        1.0 0.5 0.25
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the current rates times `gamma`, or unchanged when the schedule starts."""
        return self._scaled_rates(1 if self._starting or not self.last_epoch else self.gamma)


class ConstantLR(LRScheduler):
    """A schedule that lowers the rate by a fixed factor for the first steps, and then restores it.

        lr = base_lr * factor if t < total_iters else base_lr

    Args:
        optimizer: The optimiser whose rates are set.
        factor: The factor for the first steps, above 0 and at most 1.
        total_iters: The number of steps for which it applies.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import ConstantLR
        >>> schedule = ConstantLR(impl.optim.SGD([impl.ones(1)], lr=1.0), 0.5, total_iters=2)
        >>> for _ in range(4):
        ...     print(*schedule.get_last_lr(), end=" ")
        ...     schedule.step()
        0.5 0.5 1.0 1.0
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"factor must be above 0 and up to 1, got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the current rates, with `factor` applied at step 0 and undone at the end."""
        if self.last_epoch == 0:
            return self._scaled_rates(self.factor)
        return self._scaled_rates(1 / self.factor if self.last_epoch == self.total_iters else 1)


class LinearLR(LRScheduler):
    """A schedule whose factor moves in equal steps from one value to another: the usual warm-up.

        progress = min(t / total_iters, 1)
        lr = base_lr * (start_factor + (end_factor - start_factor) * progress)

    Args:
        optimizer: The optimiser whose rates are set.
        start_factor: The factor at step 0, above 0 and at most 1.
        end_factor: The factor from step `total_iters` on, from 0 to 1.
        total_iters: The number of steps from the one to the other.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import LinearLR
        >>> schedule = LinearLR(impl.optim.SGD([impl.ones(1)], lr=1.0), 0.5, total_iters=2)
        >>> for _ in range(4):
        ...     print(round(schedule.get_last_lr()[0], 3), end=" ")
        ...     schedule.step()
        0.5 0.75 1.0 1.0
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError("start_factor and end_factor must be up to 1, and the first above 0")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the current rates, times the ratio of this step's factor to the last one's."""
        if self.last_epoch == 0:
            return self._scaled_rates(self.start_factor)
        if self._starting or self.last_epoch > self.total_iters:
            return self._scaled_rates(1)
        return self._scaled_rates(self._factor(self.last_epoch) / self._factor(self.last_epoch - 1))

    def _factor(self, step: int) -> float:
        """Return the factor for a step from 0 to `total_iters`."""
        return self.start_factor + (self.end_factor - self.start_factor) * (step / self.total_iters)
