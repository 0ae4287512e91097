"""The schedule that runs several others in turn."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from impl.optim.lr_scheduler.base import LRScheduler
from impl.optim.lr_scheduler.plateau import ReduceLROnPlateau
from impl.optim.optimizer import Optimizer


class SequentialLR(LRScheduler):
    """A schedule that runs several others in turn, such as a warm-up and then a decay.

    At each milestone, the next schedule starts from its own step 0 and the base rates. Call `step`
    only on this schedule. Unlike torch's, it takes no `last_epoch`.

    Args:
        optimizer: The optimiser to which all the schedules belong.
        schedulers: The schedules, in the order in which they run.
        milestones: The increasing steps at which to switch. They are one fewer than the schedules.

    Examples:
        >>> from impl.optim.lr_scheduler import ConstantLR, ExponentialLR, SequentialLR
        >>> optimizer = impl.optim.SGD([impl.ones(1)], lr=1.0)
        >>> phases = [ConstantLR(optimizer, 0.125), ExponentialLR(optimizer, 0.5)]
        >>> schedule = SequentialLR(optimizer, phases, milestones=[2])
        >>> for _ in range(5):
        ...     print(*schedule.get_last_lr(), end=" ")
        ...     schedule.step()
        0.125 0.125 1.0 0.5 0.25
    """

    _unsaved = ("optimizer", "_schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(schedulers) != len(milestones) + 1:
            raise ValueError(f"{len(schedulers)} schedules need {len(schedulers) - 1} milestones")
        if any(schedule.optimizer is not optimizer for schedule in schedulers):
            raise ValueError("the schedules must all belong to the given optimiser")
        if any(isinstance(schedule, ReduceLROnPlateau) for schedule in schedulers):
            raise ValueError(
                "SequentialLR has no figure for ReduceLROnPlateau. Step that yourself."
            )
        self.optimizer, self._schedulers, self._milestones = optimizer, schedulers, list(milestones)
        self._restart()

    def _advance(self) -> None:
        """Count one step, and step the active schedule, or start it at step 0 or a milestone."""
        self.last_epoch += 1
        current = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            current._restart()
        else:
            current.step()
        self._last_lr = current.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """Return this schedule's progress, with the state of each schedule in it."""
        states = [schedule.state_dict() for schedule in self._schedulers]
        return {**super().state_dict(), "_schedulers": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore this schedule's progress, and the state of each schedule in it."""
        super().load_state_dict(state_dict)
        for schedule, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            schedule.load_state_dict(state)

    def _restart(self) -> None:
        """Go back to step 0, and start the schedule that is active there."""
        self.last_epoch = -1
        self._advance()
