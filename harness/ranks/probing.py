"""The ranks' part of the parity check: torch takes steps, and ours repeats each from its start."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.experiment.settings import Settings
from harness.ranks.trainee import Arrays, State, Trainee, open_trainee
from impl.backend import Array
from impl.data.images import Images
from impl.distributed.launcher.job import Job

_FLOOR = 0.01  # of the whole: a tensor that should be about zero is not judged by its own size


@dataclass(frozen=True)
class Step:
    """One step of the reference."""

    before: State
    batch: Array
    loss: float
    gradients: Arrays
    weights_after: Arrays

    def is_finite(self) -> bool:
        sizes = (self.loss, _norm(self.gradients), _norm(self.weights_after))
        return all(map(math.isfinite, sizes))


@dataclass(frozen=True, order=True)
class Discrepancy:
    error: float  # relative, by the L2 norm; infinite in place of NaN
    quantity: str


def lead(
    job: Job, settings: Settings, data: Images, starts: Sequence[tuple[State | None, Array]]
) -> list[Step]:
    """Take a step on each batch, from its state or else from where the last one ended."""
    steps = []
    with open_trainee(job, settings, data) as trainee:
        for state, batch in starts:
            if state:
                trainee.restore(state)
            before = trainee.state()
            loss = trainee.step(batch)
            if job.rank == 0:
                steps.append(Step(before, batch, loss, trainee.gradients(), trainee.weights()))
    return steps


def follow(
    job: Job, settings: Settings, data: Images, steps: Sequence[Step], first: Step
) -> list[Discrepancy]:
    """This rank's worst discrepancy at each step. `first` is the check's first step."""
    with open_trainee(job, settings, data) as trainee:
        return [
            max(_discrepancies(trainee, step, first), key=lambda each: each.error) for step in steps
        ]


def _discrepancies(trainee: Trainee, step: Step, first: Step) -> Iterator[Discrepancy]:
    # A memorised batch has a loss and a gradient of pure rounding, hence the floors from `first`.
    trainee.restore(step.before)
    loss = trainee.step(step.batch)
    yield _relative("the loss", abs(loss - step.loss), max(step.loss, _FLOOR * first.loss))

    gradients = trainee.gradients()
    floor = _FLOOR * max(_norm(step.gradients), _norm(first.gradients))
    for name, expected in step.gradients.items():
        gap = _norm(gradients[name] - expected) if name in gradients else math.inf
        yield _relative(f"the gradient of {name}", gap, max(_norm(expected), floor))

    # Both optimisers get the same gradients, since Adam would magnify their rounding.
    trainee.restore(step.before)
    trainee.update(step.gradients)
    weights, before = trainee.weights(), step.before.weights
    updates = {name: after - before[name] for name, after in step.weights_after.items()}
    floor = _FLOOR * _norm(updates)
    for name, expected in step.weights_after.items():
        rounding = np.spacing(np.maximum(np.abs(expected), np.abs(before[name])))
        gap = _norm(np.maximum(np.abs(weights[name] - expected) - rounding, 0))
        yield _relative(f"the update of {name}", gap, max(_norm(updates[name]), floor))


def _relative(quantity: str, gap: float, size: float) -> Discrepancy:
    if gap == 0:
        return Discrepancy(0.0, quantity)
    return Discrepancy(gap / size if size and math.isfinite(gap) else math.inf, quantity)


def _norm(values: Array | Arrays) -> float:
    if isinstance(values, dict):
        return math.hypot(*map(_norm, values.values()))
    return float(np.linalg.norm(values.astype(np.float64)))
