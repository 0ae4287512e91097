"""The ranks' part of the parity check: torch takes steps, and ours repeats each from its start."""

import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.building import build_schedule, steps_per_epoch
from harness.experiment.settings import Settings
from harness.ranks.trainee import Arrays, Chance, State, Trainee, advance, open_trainee
from impl.backend import Array
from impl.data.labelled import LabelledData
from impl.data.order import share
from impl.distributed.launcher.job import Job

_FLOOR = 0.01  # of the whole: a tensor that should be about zero is not judged by its own size
_MAX_RATES = 100_000  # some seconds of torch's time


@dataclass(frozen=True)
class Step:
    """One step of the reference."""

    before: State
    batch: Array
    loss: float
    chance: Chance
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
    job: Job, settings: Settings, data: LabelledData, start: State, batches: Sequence[Array]
) -> list[Step]:
    """Train on the batches. Rank 0 returns the steps."""
    with open_trainee(job, settings, data) as trainee:
        trainee.restore(start)
        steps = [_take(trainee, batch) for batch in batches]
    return steps if job.rank == 0 else []


def retake(
    job: Job, settings: Settings, data: LabelledData, starts: Sequence[tuple[State, list[Array]]]
) -> list[Step]:
    """A float64 step from each state, on that of its batches which leaves least to rounding."""
    from harness.ranks.torch_probes import clearance  # loads torch

    def clearance_of(batch: Array) -> float:
        parts = (batch[share(len(batch), rank, job.world_size)] for rank in range(job.world_size))
        inputs = (data.standardise(data.train.inputs[np.unique(x)]) for x in parts if len(x))
        return min(clearance(trainee.model, each) for each in inputs)

    steps = []
    with open_trainee(job, settings, data) as trainee:
        trainee.widen()
        for state, batches in starts:
            trainee.restore(state)
            clearest = max(batches, key=clearance_of)
            trainee.restore(state)  # since a forward pass may change buffers
            steps.append(_take(trainee, clearest))
    return steps if job.rank == 0 else []


def follow(
    job: Job, settings: Settings, data: LabelledData, steps: Sequence[Step], first: Step
) -> list[Discrepancy]:
    """This rank's worst discrepancy at each step. `first` is the check's first step."""
    with open_trainee(job, settings, data) as trainee:
        return [
            max(_discrepancies(trainee, step, first, job.rank), key=lambda each: each.error)
            for step in steps
        ]


def rates(job: Job, settings: Settings, data: LabelledData) -> list[float]:
    """The learning rate at each step of the run."""
    fw = importlib.import_module(settings.framework)
    optimizer = fw.optim.SGD([fw.zeros(1, requires_grad=True)], lr=settings.optimizer.lr)
    steps = min(steps_per_epoch(settings) * settings.epochs, _MAX_RATES)
    return advance(build_schedule(fw, optimizer, settings), steps)


def _take(trainee: Trainee, batch: Array) -> Step:
    before = trainee.state()
    loss, chance = trainee.step(batch)
    return Step(before, batch, loss, chance, trainee.gradients(), trainee.state())


def _discrepancies(trainee: Trainee, theirs: Step, first: Step, rank: int) -> Iterator[Discrepancy]:
    trainee.restore(theirs.before)
    ours = _take(trainee, theirs.batch)

    # A memorised batch has a loss and a gradient of pure rounding, hence the floors from `first`.
    yield _relative("the loss", abs(ours.loss - theirs.loss), max(theirs.loss, _FLOOR * first.loss))
    floor = _FLOOR * max(_norm(theirs.gradients), _norm(first.gradients))
    yield from _tensor_gaps("the gradient of", ours.gradients, theirs.gradients, floor)

    if rank == 0:  # whose buffers the others take, and whose torch's are
        yield from _buffer_gaps(ours.after.buffers, theirs.after.buffers)
    yield _relative("the schedule's position", abs(ours.after.steps - theirs.after.steps), 1)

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
        sizes = np.maximum(np.abs(weights), np.abs(before.weights[name]))
        rounding = np.spacing(sizes.astype(actual.weights[name].dtype))
        gap = _norm(np.maximum(np.abs(actual.weights[name] - weights) - rounding, 0))
        yield _relative(f"the update of {name}", gap, max(_norm(updates[name]), floor))

    for kind, tensors in expected.optimizer.items():
        kept = actual.optimizer.get(kind, {})
        yield from _tensor_gaps(f"the {kind} of", kept, tensors, _FLOOR * _norm(tensors))


def _buffer_gaps(actual: Arrays, expected: Arrays) -> Iterator[Discrepancy]:
    """A buffer may be a count, a mask, or infinite."""
    ours, theirs = (
        {name: np.where(np.isinf(x), np.sign(x * 1.0), x * 1.0) for name, x in each.items()}
        for each in (actual, expected)
    )
    return _tensor_gaps("the buffer", ours, theirs, _FLOOR * _norm(theirs))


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
