"""The schedules that move the rate up and down between a highest and a lowest value."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from impl.backend.dispatch import dispatch
from impl.optim.lr_scheduler.base import (
    LRScheduler,
    checked_choice,
    checked_count,
    checked_positive,
    for_each_group,
    require_optimizer,
)
from impl.optim.optimizer import Group, Optimizer

# The keys of a phase of `OneCycleLR`, as torch names them in a state dict.
_PHASE_KEYS = "start_lr", "start_momentum", "end_step", "end_lr", "end_momentum"


class CosineAnnealingLR(LRScheduler):
    """A schedule that lowers the rate to `eta_min` along half a period of a cosine.

        lr = eta_min + (base_lr - eta_min) * (1 + cos(pi * t / T_max)) / 2

    After `T_max` steps the cosine goes on, so the rate rises again.

    Args:
        optimizer: The optimiser whose rates are set.
        T_max: The number of steps from the base rate to the lowest.
        eta_min: The lowest rate.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import CosineAnnealingLR
        >>> schedule = CosineAnnealingLR(impl.optim.SGD([impl.ones(1)], lr=1.0), T_max=3)
        >>> for _ in range(4):
        ...     print(round(schedule.get_last_lr()[0], 3), end=" ")
        ...     schedule.step()
        1.0 0.75 0.25 0.0
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = checked_positive("T_max", T_max), eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the current rates, moved one step further along the cosine."""
        step, floor, rates = self.last_epoch, self.eta_min, self._scaled_rates(1)
        if self._starting or not step:
            return rates
        # The last step was at the floor, from where no ratio leads up, so add the rise instead.
        if (step - 1) % (2 * self.T_max) == self.T_max:
            pairs = zip(rates, self.base_lrs, strict=True)
            return [rate + (base - floor) * self._cosine(step) for rate, base in pairs]
        now, before = self._cosine(step), self._cosine(step - 1)
        return [floor + (rate - floor) * now / before for rate in rates]

    def _cosine(self, step: int) -> float:
        """Return the curve's height at `step`, which is 1 at step 0 and 0 at `T_max`."""
        return (1 + math.cos(math.pi * step / self.T_max)) / 2


class CosineAnnealingWarmRestarts(LRScheduler):
    """A schedule that lowers the rate along half a period of a cosine, again and again.

        lr = eta_min + (base_lr - eta_min) * (1 + cos(pi * T_cur / T_i)) / 2

    `T_cur` counts the steps since the last restart, and `T_i` is the length of the current cycle.

    Args:
        optimizer: The optimiser whose rates are set.
        T_0: The number of steps in the first cycle.
        T_mult: The whole number by which each restart multiplies that length.
        eta_min: The rate that each cycle falls towards.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming. Unlike torch's, it then
            finds the right cycle after any number of restarts.

    Examples:
        >>> from impl.optim.lr_scheduler import CosineAnnealingWarmRestarts
        >>> schedule = CosineAnnealingWarmRestarts(impl.optim.SGD([impl.ones(1)], lr=1.0), 2, 2)
        >>> for _ in range(7):
        ...     print(round(schedule.get_last_lr()[0], 2), end=" ")
        ...     schedule.step()
        1.0 0.5 1.0 0.85 0.5 0.15 1.0
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0 = self.T_i = checked_count("T_0", T_0)
        self.T_mult, self.eta_min = checked_count("T_mult", T_mult), eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the rates at `T_cur` of the current cycle."""
        return [_along_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step, or go to the step `epoch`, which may have a fraction."""
        if epoch is not None and not 0 <= (epoch := float(epoch)) < math.inf:
            raise ValueError(f"epoch must be 0 or more, got {epoch}")
        dispatch(self._advance, epoch)

    def _advance(self, epoch: float | None = None) -> None:
        if epoch is None and self.last_epoch >= 0:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        else:
            self.last_epoch, self.T_cur, self.T_i = math.floor(epoch or 0), epoch or 0, self.T_0
        if self.T_mult == 1:
            self.T_cur %= self.T_i
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """A schedule that raises the rate to `max_lr`, and then lowers it far below where it began.

    The momentum, or Adam's first beta, moves the opposite way. Step it after each batch, and at
    most `total_steps` times. It replaces the optimiser's own rate and momentum. Unlike torch's, a
    linear one stays at its lowest rate after the last step, and does not go on to a negative one.

    Args:
        optimizer: The optimiser whose rates and momenta are set.
        max_lr: The highest rate, or a list with one for each parameter group.
        total_steps: The length of the cycle. Give this, or else the next two.
        epochs: The number of epochs.
        steps_per_epoch: The number of batches in each.
        pct_start: The fraction of the cycle in which the rate rises.
        anneal_strategy: The shape of each phase: "cos" or "linear".
        cycle_momentum: Whether to set the momentum too. The optimiser must then have one.
        base_momentum: The momentum at the highest rate, or one for each group.
        max_momentum: The momentum at the start and at the end, or one for each group.
        div_factor: `max_lr` divided by this is the first rate.
        final_div_factor: The first rate divided by this is the last.
        three_phase: Whether the rate first falls back as fast as it has risen, and then goes on.
        last_epoch: -1 to start afresh. See `LRScheduler` for resuming.

    Examples:
        >>> from impl.optim.lr_scheduler import OneCycleLR
        >>> optimizer = impl.optim.SGD([impl.ones(1)])
        >>> schedule = OneCycleLR(optimizer, max_lr=1.0, total_steps=6, pct_start=0.5)
        >>> for _ in range(6):
        ...     print("{lr:.2f}/{momentum:.2f}".format(**optimizer.param_groups[0]), end=" ")
        ...     schedule.step()
        0.04/0.95 0.52/0.90 1.00/0.85 0.75/0.88 0.25/0.92 0.00/0.95
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        require_optimizer(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("give total_steps, or else both epochs and steps_per_epoch")
            total_steps = checked_count("epochs", epochs) * steps_per_epoch
        self.total_steps = checked_count("the number of steps", total_steps)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, got {pct_start}")
        self._anneal_func_type = checked_choice("anneal_strategy", anneal_strategy, *_CURVES)
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults
        if cycle_momentum and not (self.use_beta1 or "momentum" in optimizer.defaults):
            kind = type(optimizer).__name__
            raise ValueError(f"{kind} has no momentum, so give cycle_momentum=False")

        # Each corner of the curve is a step, and the groups' settings with its rate and momentum.
        rise, first = float(pct_start * self.total_steps) - 1, ("initial_lr", "max_momentum")
        corners = [(0.0, *first), (rise, "max_lr", "base_momentum")]
        corners += [(2 * rise, *first)] if three_phase else []
        corners += [(self.total_steps - 1, "min_lr", "max_momentum")]
        self._schedule_phases: list[dict[str, Any]] = [
            dict(zip(_PHASE_KEYS, (*start[1:], *end), strict=True))
            for start, end in itertools.pairwise(corners)
        ]
        peaks = {"max_lr": max_lr}
        if cycle_momentum:
            peaks |= {"base_momentum": base_momentum, "max_momentum": max_momentum}
        by_group = {name: for_each_group(name, x, optimizer) for name, x in peaks.items()}
        for index, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: values[index] for name, values in by_group.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Return the rates for this step, after setting the momenta."""
        if (step := self.last_epoch) > self.total_steps:
            raise ValueError(
                f"OneCycleLR has been stepped {step} times, but its total_steps is "
                f"{self.total_steps}. Count every batch of every epoch, a short last one too."
            )
        start, phases, groups = 0.0, self._schedule_phases, self.optimizer.param_groups
        for phase in phases:
            if step <= phase["end_step"] or phase is phases[-1]:
                break
            start = phase["end_step"]
        length, curve = phase["end_step"] - start, _CURVES[self._anneal_func_type]
        progress = (step - start) / length if length else 1

        def current(group: Group, name: str) -> float:
            return curve(group[phase[f"start_{name}"]], group[phase[f"end_{name}"]], progress)

        for group in groups if self.cycle_momentum else ():
            if self.use_beta1:
                group["betas"] = current(group, "momentum"), *group["betas"][1:]
            else:
                group["momentum"] = current(group, "momentum")
        return [current(group, "lr") for group in groups]


def _along_cosine(start: float, end: float, progress: float) -> float:
    """Go from `start` to `end` along half a period of a cosine, as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _along_line(start: float, end: float, progress: float) -> float:
    """Go from `start` to `end` in a straight line, and stay there once `progress` is past 1."""
    return start + (end - start) * min(progress, 1)


_CURVES = {"cos": _along_cosine, "linear": _along_line}
