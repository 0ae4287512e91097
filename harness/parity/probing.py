"""The ranks' side of the parity check.

Torch's ranks take steps and record them. Our ranks then repeat each step from its recorded start,
and measure how far their results are from the record. Torch's own exact strategies are held to its
plain DDP in the same way. The public functions are run on every rank by
`Workers.run`, which supplies `job`, `settings` and `data`.
"""

import enum
import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from harness.experiment.building import averaging_period, build_schedule
from harness.experiment.settings import Settings
from harness.ranks.adapter import Arrays, FrameworkAdapter, State, advance, open_adapter, to_array
from harness.tasks.data import TaskData
from impl.launcher.job import Job

T = TypeVar("T")

# A tensor that should be about zero is not judged by its own norm, but by this fraction of the
# norm of all tensors of its kind.
_FLOOR = 0.01
_EVALUATION_SAMPLES = 16  # of each batch, whose outputs are compared in evaluation mode
_REPEATS = 8  # of a step, since a random model may well give the same loss twice
_LARGE_HALF = 60_000  # It has the spacing of the largest float16, whose own spacing is infinite.
_MAX_RATES = 100_000  # Torch takes some seconds to step a schedule this often.


class Norms(NamedTuple):
    """A step's loss, and the L2 norm of all its gradients.

    The first step's norms set a floor under the sizes that later errors are divided by. Once a
    batch is memorised, its loss and gradients are nothing but rounding.
    """

    loss: float
    gradient: float


@dataclass(frozen=True)
class Step:
    """The record of a training step: the state before it, what it computed, and the state after.

    It is rank 0's. Under a strategy that lets the ranks differ, `peers` has those of the others.
    """

    before: State
    batch: np.ndarray  # the indices of the global batch's samples
    eval_output: np.ndarray  # the model's output for a few of the samples, before the step
    loss: float
    met_dropout: bool  # whether the model has dropout, which was switched off
    gradients: Arrays
    after: State
    local_gradients: Arrays  # those that the rank handed to an exchange in float16, if it did
    peers: tuple["Step", ...] = ()

    @property
    def by_rank(self) -> tuple["Step", ...]:
        """The record of each rank, or one that holds for all."""
        return self, *self.peers

    def norms(self) -> Norms:
        """Return the loss and the norm of the gradients."""
        return Norms(self.loss, _norm(self.gradients))

    def is_finite(self) -> bool:
        """Say whether the loss, gradients, new weights and new optimiser state are all finite."""
        moments = map(_norm, self.after.optimizer.values())
        return all(map(math.isfinite, (*self.norms(), _norm(self.after.weights), *moments)))


class Rounding(enum.Flag):
    """The ways in which rounding can put a correct quantity over the limit."""

    SUMS = enum.auto()  # Torch's own float32 sums are further from the exact value than the limit.
    KINK = enum.auto()  # A ReLU's input is rounded across zero, or a max-pool's across a tie.


@dataclass(frozen=True, order=True)
class Discrepancy:
    """How far one quantity, such as a gradient, is from torch's. Instances sort by their error."""

    error: float  # relative, by the L2 norm; infinite in place of NaN
    quantity: str  # such as "the gradient of 1.bias"
    possible_causes: Rounding = field(default=Rounding(0), compare=False)


def reference_steps(
    job: Job,
    settings: Settings,
    data: TaskData,
    start: Sequence[State],
    batches: Sequence[np.ndarray],
) -> list[Step]:
    """Train on the batches from `start`, which has each rank's state or one for all.

    Returns the records, on the ranks where they can differ.
    """
    with open_adapter(job, settings, data) as adapter:
        adapter.restore(_own(start, job))
        steps = [_record_step(adapter, batch) for batch in batches]
    return steps if _has_own_records(job, settings) else []


def float64_steps(
    job: Job,
    settings: Settings,
    data: TaskData,
    starts: Sequence[tuple[Sequence[State], list[np.ndarray]]],
) -> list[Step]:
    """Take one step in float64 from each start, and return the records as `reference_steps` does.

    Each start comes with candidate batches. The step uses the one that stays furthest from any
    kink. A model that cannot run in float64 stays in float32.
    """
    steps = []
    with open_adapter(job, settings, data) as adapter:
        adapter.to_float64()
        for start, batches in starts:
            adapter.restore(state := _own(start, job))
            safest = batches[0]
            if len(batches) > 1:
                safest = max(batches, key=adapter.kink_margin)
                adapter.restore(state)  # The forward passes may have changed buffers.
            steps.append(_record_step(adapter, safest))
    return steps if _has_own_records(job, settings) else []


def compare_steps(
    job: Job, settings: Settings, data: TaskData, steps: Sequence[Step], initial: Norms
) -> list[list[Discrepancy]]:
    """Repeat each of torch's steps, and return this rank's discrepancies for each of them.

    `initial` are the norms of the check's first step.
    """
    with open_adapter(job, settings, data) as adapter:
        return [list(_compare_step(job, settings, adapter, step, initial)) for step in steps]


def is_repeatable(job: Job, settings: Settings, data: TaskData, step: Step) -> bool:
    """Say whether taking a step repeatedly from the same state always gives the same loss."""
    losses = set()
    with open_adapter(job, settings, data) as adapter:
        for _ in range(_REPEATS):
            adapter.restore(step.before)
            losses.add(adapter.step(step.batch))
    return len(losses) == 1


def unsaved_tensors(job: Job, settings: Settings, data: TaskData) -> Arrays:
    """Return, by name, the tensors of a new model that are not in its `state_dict`."""
    with open_adapter(job, settings, data) as adapter:
        model, is_tensor = adapter.model, adapter.framework.is_tensor
        tensors = dict(model.named_buffers())
        for path, module in model.named_modules():
            attributes = {f"{path}.{name}".lstrip("."): x for name, x in vars(module).items()}
            tensors |= {name: x for name, x in attributes.items() if is_tensor(x)}
        saved = model.state_dict()
        return {name: to_array(x) for name, x in tensors.items() if name not in saved}


def rates(job: Job, settings: Settings, data: TaskData) -> list[float]:
    """Return the schedule's learning rate at each step of the run, up to `_MAX_RATES` steps."""
    fw = importlib.import_module(settings.computed_by)
    optimizer = fw.optim.SGD([fw.zeros(1, requires_grad=True)], lr=settings.optimizer.lr)
    steps = min(settings.total_steps, _MAX_RATES)
    return advance(build_schedule(fw, optimizer, settings), steps)


def _own(by_rank: Sequence[T], job: Job) -> T:
    """Return this rank's entry, of one for each rank or one for all."""
    return by_rank[job.rank % len(by_rank)]


def _has_own_records(job: Job, settings: Settings) -> bool:
    """Say whether this rank of torch returns its records. Under DDP, rank 0's hold for all."""
    return job.rank == 0 or settings.strategy.name != "ddp"


def _record_step(adapter: FrameworkAdapter, batch: np.ndarray) -> Step:
    """Take a training step from the adapter's current state, and return its record."""
    before, eval_output = adapter.state(), adapter.predict(batch[:_EVALUATION_SAMPLES])
    loss = adapter.step(batch)
    results = adapter.gradients(), adapter.state(), adapter.local_gradients()
    return Step(before, batch, eval_output, loss, adapter.met_dropout, *results)


def _compare_step(
    job: Job, settings: Settings, adapter: FrameworkAdapter, record: Step, initial: Norms
) -> Iterator[Discrepancy]:
    """Repeat one of torch's steps from its start, and yield a discrepancy for each quantity."""
    theirs = _own(record.by_rank, job)
    before = theirs.before
    adapter.rewind(before, theirs.batch)
    ours = _record_step(adapter, theirs.batch)

    floor = _FLOOR * max(_norm(theirs.gradients), initial.gradient)
    actual = _without_half_rounding(ours.gradients, record)
    for found in _compare_tensors("the gradient of", actual, theirs.gradients, floor):
        yield replace(found, possible_causes=Rounding.SUMS | Rounding.KINK)

    loss_size = max(abs(theirs.loss), _FLOOR * abs(initial.loss))
    forward = [_discrepancy("the loss", abs(ours.loss - theirs.loss), loss_size)]
    outputs = ({"evaluation": step.eval_output} for step in (ours, theirs))
    forward += _compare_values("the output in", *outputs)
    if job.rank == 0 or record.peers:  # Under DDP, the other ranks take rank 0's buffers.
        forward += _compare_values("the buffer", ours.after.buffers, theirs.after.buffers)
    yield from (replace(found, possible_causes=Rounding.SUMS) for found in forward)
    yield _discrepancy("the schedule's position", abs(ours.after.steps - theirs.after.steps), 1)

    # Adam would magnify the gradients' rounding, so updates are compared on equal gradients.
    # First our optimiser is held to torch's, on torch's gradients. Then our training step is held
    # to our optimiser, on our gradients.
    ends_period = before.phase == averaging_period(settings) - 1
    is_averaged = ends_period and settings.strategy.name == "local_sgd"
    on_theirs, on_ours = (
        _apply_update(adapter, before, step.gradients, is_averaged) for step in (theirs, ours)
    )
    roundings = job.world_size if is_averaged else 1
    is_unchecked = settings.optimizer.unchecked_step is not None
    expected = replace(theirs.after, weights={}) if is_unchecked else theirs.after
    yield from _compare_updates(before, on_theirs, expected, roundings)
    yield from _compare_updates(before, ours.after, on_ours, roundings)


def _without_half_rounding(gradients: Arrays, theirs: Step) -> Arrays:
    """Move gradients towards torch's, by as much as an exchange in float16 can set the two apart.

    The least difference in float32 can tip a term to the next float16, and the frameworks divide
    and add in different orders. So an element may be off by one unit in float16's last place for
    each rank, and one more. The unit is taken from the terms' sizes, since their sum may cancel.
    """
    if not theirs.local_gradients:
        return gradients
    names, ranks = theirs.local_gradients, len(theirs.by_rank)
    terms = {k: np.stack([x.local_gradients[k] for x in theirs.by_rank]) / ranks for k in names}
    unclipped = _norm({name: each.sum(0) for name, each in terms.items()})
    units = (ranks + 1) * min(1, _norm(theirs.gradients) / (unclipped or 1))
    moved = {}
    for name in gradients.keys() & terms.keys():
        sizes = np.minimum(np.abs(terms[name]).sum(0), _LARGE_HALF).astype(np.float16)
        leeway, own = units * np.spacing(sizes).astype(np.float64), gradients[name]
        moved[name] = np.clip(theirs.gradients[name], own - leeway, own + leeway)
    return gradients | moved


def _apply_update(
    adapter: FrameworkAdapter, before: State, gradients: Arrays, is_averaged: bool
) -> State:
    """Return the state that the optimiser makes from `before` with the given gradients.

    `is_averaged` says that the step ends a period of local SGD, by averaging the ranks' weights.
    """
    adapter.restore(before)
    adapter.update(gradients)
    after = adapter.state()
    return replace(after, weights=adapter.mean_over_ranks(after.weights)) if is_averaged else after


def _compare_updates(
    before: State, actual: State, expected: State, roundings: int
) -> Iterator[Discrepancy]:
    """Yield the discrepancies in each weight's update and in the optimiser's new state.

    Each weight may be off by one unit in its last place for each of its `roundings`. That would
    otherwise dominate a small update.
    """
    updates = {name: after - before.weights[name] for name, after in expected.weights.items()}
    floor = _FLOOR * _norm(updates)
    for name, weights in expected.weights.items():
        sizes = np.maximum(np.abs(weights), np.abs(before.weights[name]))
        rounding = roundings * np.spacing(sizes.astype(actual.weights[name].dtype))
        gap = _norm(np.maximum(np.abs(actual.weights[name] - weights) - rounding, 0))
        yield _discrepancy(f"the update of {name}", gap, max(_norm(updates[name]), floor))

    for kind, tensors in expected.optimizer.items():
        ours = actual.optimizer.get(kind, {})
        yield from _compare_tensors(f"the {kind} of", ours, tensors, _FLOOR * _norm(tensors))


def _compare_values(role: str, actual: Arrays, expected: Arrays) -> Iterator[Discrepancy]:
    """Compare buffers or outputs, which unlike gradients may be integers, masks or infinite.

    All are converted to floats, and an infinity counts as 1 or -1.
    """
    ours, theirs = (
        {name: np.where(np.isinf(x), np.sign(x * 1.0), x * 1.0) for name, x in side.items()}
        for side in (actual, expected)
    )
    return _compare_tensors(role, ours, theirs, _FLOOR * _norm(theirs))


def _compare_tensors(
    role: str, actual: Arrays, expected: Arrays, floor: float
) -> Iterator[Discrepancy]:
    """Yield each expected tensor's error, relative to its norm or to `floor` if that is larger.

    `role` goes before the tensor's name, as in "the gradient of". A tensor that `actual` lacks has
    an infinite error.
    """
    for name, values in expected.items():
        gap = _norm(actual[name] - values) if name in actual else math.inf
        yield _discrepancy(f"{role} {name}", gap, max(_norm(values), floor))


def _discrepancy(quantity: str, gap: float, size: float) -> Discrepancy:
    """Return the relative error `gap / size`: zero without a gap, and infinite if undefined."""
    if gap == 0:
        return Discrepancy(0.0, quantity)
    return Discrepancy(gap / size if size and math.isfinite(gap) else math.inf, quantity)


def _norm(values: np.ndarray | Arrays) -> float:
    """Return the L2 norm of an array, or of all the arrays in a dict together, in float64."""
    if isinstance(values, dict):
        return math.hypot(*map(_norm, values.values()))
    return float(np.linalg.norm(np.asarray(values, np.float64)))
