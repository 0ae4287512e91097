"""`LRScheduler`, the base class of all schedules, and the checks of their arguments."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from impl.backend.dispatch import dispatch, require_eager
from impl.optim.optimizer import Optimizer


class LRScheduler:
    """The base class of schedules, which set an optimiser's learning rates as training goes on.

    To write your own, subclass it and define `get_lr`. The constructor sets the rates for step 0,
    so assign whatever `get_lr` reads before calling it.

    Args:
        optimizer: The optimiser whose groups' `"lr"` is set.
        last_epoch: -1 to start afresh. To resume, load the optimiser's state first, and give the
            step before the one to resume at. `load_state_dict` is the simpler way.

    Attributes:
        last_epoch: The number of calls of `step` so far.
        base_lrs: The initial rate of each parameter group.

    Examples:
        >>> class Harmonic(impl.optim.lr_scheduler.LRScheduler):
        ...     def get_lr(self):
        ...         return [base / (1 + self.last_epoch) for base in self.base_lrs]
        >>> schedule = Harmonic(impl.optim.SGD([impl.ones(1)], lr=1.0))
        >>> schedule.step()
        >>> schedule.get_last_lr()
        [0.5]
    """

    _unsaved: tuple[str, ...] = ("optimizer",)  # the attributes that `state_dict` leaves out

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        require_optimizer(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError("to resume at last_epoch, load the optimiser's state_dict first")
            group.setdefault("initial_lr", group["lr"])
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        # A resumed optimiser has the current rates already, so this step must not scale them.
        self._starting = True
        self.step()
        self._starting = False

    def get_lr(self) -> Sequence[float]:
        """Compute each group's rate for step `last_epoch`. A subclass defines this.

        It is meant to be called by `step`. To read the current rates, use `get_last_lr`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def step(self) -> None:
        """Advance by one step, and set the optimiser's rates. Unlike torch's, it takes no epoch."""
        dispatch(self._advance)

    def get_last_lr(self) -> list[float]:
        """Return the rates that this schedule last set, one for each parameter group."""
        require_eager("reads the learning rate")
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's settings and progress: its attributes, except the optimiser."""
        return {name: value for name, value in vars(self).items() if name not in self._unsaved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the settings and progress that `state_dict` returned.

        The current rates are in the optimiser's state, so load that as well.
        """
        vars(self).update({k: v for k, v in state_dict.items() if k not in self._unsaved})

    def _advance(self) -> None:
        """Count one step and set its rates. A compiled step calls this again at each replay."""
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def _restart(self) -> None:
        """Go back to step 0 and the base rates, as when `SequentialLR` switches to this one."""
        self.last_epoch = -1
        self._set_rates(self.base_lrs)
        self.step()

    def _set_rates(self, rates: Iterable[float]) -> None:
        """Give each parameter group its rate, and remember the rates for `get_last_lr`."""
        self._last_lr = list(rates)
        groups = self.optimizer.param_groups
        if len(self._last_lr) != len(groups):
            raise ValueError(
                f"the schedule has {len(self._last_lr)} rates for {len(groups)} groups"
            )
        for group, rate in zip(groups, self._last_lr, strict=True):
            group["lr"] = rate

    def _scaled_rates(self, factor: float) -> list[float]:
        """Return each group's current rate times `factor`."""
        return [group["lr"] * factor for group in self.optimizer.param_groups]


def require_optimizer(optimizer: Any) -> None:
    """Raise unless `optimizer` is one of our optimisers."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a schedule takes an optimiser, not {type(optimizer).__name__}")


def for_each_group(name: str, value: float | Sequence[float], optimizer: Optimizer) -> list[float]:
    """Return the argument `name` as a list, with one value for each parameter group."""
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{name} has {len(values)} values for {groups} parameter groups")
    return values


def checked_choice(name: str, value: str, *choices: str) -> str:
    """Return `value`, or raise if the argument `name` is none of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
    return value


def checked_count(name: str, value: Any) -> int:
    """Return `value` as an int, or raise if the argument `name` is no whole number above 0."""
    if not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    return checked_positive(name, int(value))


def checked_positive(name: str, value: int) -> int:
    """Return `value`, or raise if the argument `name` is not above 0."""
    if not value > 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return value
