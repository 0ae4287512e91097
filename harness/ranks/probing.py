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
    after: State

    def is_finite(self) -> bool:
        kept = map(_norm, self.after.optimizer.values())
        sizes = (self.loss, _norm(self.gradients), _norm(self.after.weights), *kept)
        return all(map(math.isfinite, sizes))


@dataclass(frozen=True, order=True)
class Discrepancy:
    error: float  # relative, by the L2 norm; infinite in place of NaN
    quantity: str


def lead(
    job: Job, settings: Settings, data: Images, start: State, batches: Sequence[Array]
) -> list[Step]:
    """Train on the batches. Rank 0 returns the steps."""
    with open_trainee(job, settings, data) as trainee:
        trainee.restore(start)
        steps = [_take(trainee, batch) for batch in batches]
    return steps if job.rank == 0 else []


def retake(
    job: Job, settings: Settings, data: Images, starts: Sequence[tuple[State, Array]]
) -> list[Step]:
    """Take one step from each state, replacing the samples that rounding could send either way."""
    from harness.ranks.reference import near_a_kink  # loads torch

    steps = []
    with open_trainee(job, settings, data) as trainee:
        for state, batch in starts:
            trainee.restore(state)
            clear = batch[~near_a_kink(trainee.model, data.standardise(data.train.pixels[batch]))]
            steps.append(_take(trainee, np.resize(clear, len(batch)) if len(clear) else batch))
    return steps if job.rank == 0 else []


def follow(
    job: Job, settings: Settings, data: Images, steps: Sequence[Step], first: Step
) -> list[Discrepancy]:
    """This rank's worst discrepancy at each step. `first` is the check's first step."""
    with open_trainee(job, settings, data) as trainee:
        return [
            max(_discrepancies(trainee, step, first), key=lambda each: each.error) for step in steps
        ]


def _take(trainee: Trainee, batch: Array) -> Step:
    before = trainee.state()
    loss = trainee.step(batch)
    return Step(before, batch, loss, trainee.gradients(), trainee.state())


def _discrepancies(trainee: Trainee, theirs: Step, first: Step) -> Iterator[Discrepancy]:
    trainee.restore(theirs.before)
    ours = _take(trainee, theirs.batch)

    # A memorised batch has a loss and a gradient of pure rounding, hence the floors from `first`.
    yield _relative("the loss", abs(ours.loss - theirs.loss), max(theirs.loss, _FLOOR * first.loss))
    floor = _FLOOR * max(_norm(theirs.gradients), _norm(first.gradients))
    yield from _tensor_gaps("the gradient of", ours.gradients, theirs.gradients, floor)

    # Adam would magnify the gradients' rounding, so updates are compared on equal gradients: our
    # optimiser against torch's on torch's, and our whole step against our optimiser on ours.
    before = theirs.before
    yield from _update_gaps(before, _updated(trainee, before, theirs.gradients), theirs.after)
    yield from _update_gaps(before, ours.after, _updated(trainee, before, ours.gradients))


def _updated(trainee: Trainee, before: State, gradients: Arrays) -> State:
    trainee.restore(before)
    trainee.update(gradients)
    return trainee.state()


def _update_gaps(before: State, actual: State, expected: State) -> Iterator[Discrepancy]:
    updates = {name: after - before.weights[name] for name, after in expected.weights.items()}
    floor = _FLOOR * _norm(updates)
    for name, weights in expected.weights.items():
        rounding = np.spacing(np.maximum(np.abs(weights), np.abs(before.weights[name])))
        gap = _norm(np.maximum(np.abs(actual.weights[name] - weights) - rounding, 0))
        yield _relative(f"the update of {name}", gap, max(_norm(updates[name]), floor))

    for kind, tensors in expected.optimizer.items():
        kept = actual.optimizer.get(kind, {})
        yield from _tensor_gaps(f"the {kind} of", kept, tensors, _FLOOR * _norm(tensors))


def _tensor_gaps(
    role: str, actual: Arrays, expected: Arrays, floor: float
) -> Iterator[Discrepancy]:
    for name, values in expected.items():
        gap = _norm(actual[name] - values) if name in actual else math.inf
        yield _relative(f"{role} {name}", gap, max(_norm(values), floor))


def _relative(quantity: str, gap: float, size: float) -> Discrepancy:
    if gap == 0:
        return Discrepancy(0.0, quantity)
    return Discrepancy(gap / size if size and math.isfinite(gap) else math.inf, quantity)


def _norm(values: Array | Arrays) -> float:
    if isinstance(values, dict):
        return math.hypot(*map(_norm, values.values()))
    return float(np.linalg.norm(np.asarray(values, np.float64)))
