"""How long each rank computes: slow ranks, jitter, and a simulated rank's time for a step."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from impl.arguments import is_number
from impl.distributed.comm.context import Clock
from impl.distributed.comm.traffic import Ledger


@dataclass(frozen=True)
class Compute:
    """How long a rank computes in a training step, to give to `spawn` or `Trainer` as `compute`.

    torch has no counterpart. In each step, a rank computes for

        (step_ms + sample_ms * its samples) * its factor in `slow` * (1 + its jitter)

    Without `step_ms` and `sample_ms`, the first factor is the time that the rank really takes.
    With either, which needs the transport "simulated", nothing else that a rank computes takes any
    time, and every repeat of a run has the same times.

    Args:
        step_ms: The milliseconds of a step.
        jitter: The mean share by which a step is delayed. Each rank draws it for each step, from
            an exponential distribution that follows from the seed.
        slow: For some ranks, how many times as long they take.
        sample_ms: The further milliseconds for each of the rank's samples.

    Examples:
        >>> def work(rank):
        ...     model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        ...     model(impl.ones(1)).backward()
        ...     return round(dist.now(), 6)
        >>> compute = dist.Compute(step_ms=20, slow={3: 2.0})
        >>> dist.spawn(work, nprocs=4, transport="simulated", compute=compute)
        [0.04, 0.04, 0.04, 0.04]
    """

    step_ms: float | None = None
    jitter: float = 0
    slow: Mapping[int, float] = field(default_factory=dict)
    sample_ms: float | None = None

    def __post_init__(self) -> None:
        for name in ("step_ms", "jitter", "sample_ms"):
            if not (
                _is_at_least(value := getattr(self, name), 0) or (value is None and "ms" in name)
            ):
                raise ValueError(f"{name} must be a number, 0 or more, got {value!r}")
        if not isinstance(self.slow, Mapping) or not all(
            isinstance(rank, numbers.Integral) and int(rank) >= 0 and _is_at_least(factor, 1)
            for rank, factor in self.slow.items()
        ):
            raise ValueError(
                f"slow must map ranks to factors of 1 or more, as in {{3: 2}}, got {self.slow!r}"
            )

    @property
    def is_measured(self) -> bool:
        """Whether a step takes as long as the rank really computes."""
        return self.step_ms is None and self.sample_ms is None


def _is_at_least(value: Any, lowest: float) -> bool:
    return is_number(value) and lowest <= value < math.inf


class Pace:
    """Makes one rank's steps take the time that a `Compute` gives them, by sleeping on its clock.

    Code that is about to communicate within a step first says how much of it is done, with `spend`.
    So a gradient's bucket leaves while the rest of the backward pass is still to be paid for.
    """

    def __init__(self, compute: Compute, rank: int, clock: Clock, ledger: Ledger) -> None:
        self._compute, self._rank, self._clock, self._ledger = compute, rank, clock, ledger
        self._own_steps, self._is_told = 0, False
        self._left = self._busy_s = 0.0  # the step's unpaid share, and `_busy` at the last payment
        self.count(0)
        self._start((0, 0))

    def begin(self, samples: float, *key: int) -> None:
        """Begin a step on that many samples. Its jitter follows from the rank and `key`."""
        self._is_told = True
        self.count(samples)
        self._start(key)

    def end(self) -> None:
        """Let the rest of the time pass for the step that `begin` has begun."""
        self.spend(1)
        self._is_told = False

    @property
    def needs_count(self) -> bool:
        """Whether the time depends on a number of samples that `begin` has not given."""
        return bool(self._compute.sample_ms) and not self._is_told

    def count(self, samples: float) -> None:
        """Set the number of the step's samples."""
        compute = self._compute
        self._seconds = ((compute.step_ms or 0) + (compute.sample_ms or 0) * samples) / 1000

    def spend(self, share: float) -> None:
        """Let the time pass that a further share of the step takes. A share of 1 is all the rest.

        If nobody calls `begin`, as under a plain `DistributedDataParallel`, a step that has been
        paid for in full is followed by the next.
        """
        if not (self._left or self._is_told):
            self._own_steps += 1
            self._start((0, self._own_steps), self._busy_s)
        share = min(share, self._left)
        if self._compute.is_measured:
            seconds = (self._factor - 1) * (self._busy() - self._busy_s)
        else:
            seconds = self._factor * self._seconds * share
        if seconds > 0:
            self._clock.sleep(seconds)
        self._left, self._busy_s = self._left - share, self._busy()

    def _start(self, key: tuple[int, ...], since: float | None = None) -> None:
        compute = self._compute
        self._factor, self._left = compute.slow.get(self._rank, 1.0), 1.0
        if compute.jitter:
            self._factor *= 1 + np.random.default_rng(
                [self._rank, *(x % 2**64 for x in key)]
            ).exponential(compute.jitter)
        self._busy_s = self._busy() if since is None else since

    def _busy(self) -> float:
        """Return the rank's time so far, without that in its communication."""
        return self._clock.now() - self._ledger.seconds
