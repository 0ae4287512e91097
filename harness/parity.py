"""The parity check: does our step compute what torch's does?

Runs that are left to themselves drift apart by rounding, and Adam hides a wrong scale. So every
step starts from the same state, and losses, gradients and updates are compared separately.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from harness.experiment.settings import NoSchedule, Settings
from harness.ranks import probing
from harness.ranks.probing import Discrepancy, Step
from harness.workers import Workers
from impl.backend import Array
from impl.data.order import batches, epoch_order

LIMIT = 1e-4
STEPS = 10
RETRIES = 2  # a ReLU input that rounds across zero can spoil a correct step
_CANDIDATES = 16  # batches that a retry chooses among
_SAMPLES_PER_RANK = 8  # different ones, in such a batch
WITHOUT_DROPOUT = "dropout was switched off for the check"


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["pass", "fail", "unchecked"]
    detail: str
    error: float | None = None


def check_parity(workers: Workers, settings: Settings) -> Verdict:
    """Compare one of our cells with its reference, at its own worker count and transport."""
    start = workers.initial_state(settings)
    steps = workers.run(probing.lead, settings.reference(), start, _batches(settings))[0]
    if any(step.chance.other for step in steps):
        return Verdict("unchecked", "the model draws random numbers other than for dropout")
    if wrong_rate := _check_rates(workers, settings):
        return wrong_rate
    remark = f"; {WITHOUT_DROPOUT}" * any(step.chance.dropout for step in steps)
    steps = list(itertools.takewhile(Step.is_finite, steps))

    best: dict[int, Discrepancy] = {}
    trials = dict(enumerate(steps))
    for attempt in itertools.count():
        if not trials:
            break
        by_rank = workers.run(probing.follow, settings, list(trials.values()), steps[0])
        for index, found in zip(trials, zip(*by_rank, strict=True), strict=True):
            best[index] = min(max(found), best.get(index, max(found)))
        over = [index for index in trials if best[index].error > LIMIT]
        trials = _retake(workers, settings, steps, over, attempt) if attempt < RETRIES else {}
    verdict = _verdict(best)
    return replace(verdict, detail=verdict.detail + remark)


def _check_rates(workers: Workers, settings: Settings) -> Verdict | None:
    """Ten steps see little of a schedule, so its whole course is compared."""
    if isinstance(settings.lr_schedule, NoSchedule):
        return None
    alone = settings.model_copy(update={"workers": 1})
    ours, theirs = (workers.run(probing.rates, each)[0] for each in (alone, alone.reference()))
    for step, (rate, expected) in enumerate(zip(ours, theirs, strict=True), 1):
        if not math.isclose(rate, expected, rel_tol=LIMIT, abs_tol=1e-12 * max(theirs[0], rate)):
            detail = f"step {step}: the learning rate is {rate:g}, but torch's is {expected:g}"
            return Verdict("fail", detail, abs(rate - expected) / (expected or rate))
    return None


def _batches(settings: Settings) -> list[Array]:
    """The run's first batches, with the epoch's last, which may be short, among them."""
    chosen: list[Array] = []
    for epoch in range(STEPS):
        order = epoch_order(settings.train_samples, settings.seed, epoch)
        *leading, last = batches(order, settings.batch_size)
        chosen += [*leading[: STEPS - 1], last]
    return chosen[:STEPS]


def _retake(
    workers: Workers, settings: Settings, steps: list[Step], indices: list[int], attempt: int
) -> dict[int, Step]:
    """Those steps again, from the same states, on other batches of the same size.

    Among a large batch's activations, some always lie within rounding of a kink. So these batches
    repeat a few samples, which differ between the ranks. And torch takes them in float64, since its
    own float32 sums can be further from the truth than the limit.
    """
    if not indices:
        return {}
    random = np.random.default_rng([settings.seed, attempt, STEPS])

    def draw(size: int) -> Array:
        count = min(size, _SAMPLES_PER_RANK * settings.workers)
        return random.choice(settings.train_samples, count, False)[np.arange(size) * count // size]

    starts = [
        (steps[i].before, [draw(len(steps[i].batch)) for _ in range(_CANDIDATES)]) for i in indices
    ]
    retaken = workers.run(probing.retake, settings.reference(), starts)[0]
    return {i: step for i, step in zip(indices, retaken, strict=True) if step.is_finite()}


def _verdict(best: dict[int, Discrepancy]) -> Verdict:
    failed = [index for index, found in best.items() if found.error > LIMIT]
    if not failed and len(best) < STEPS:
        return Verdict("unchecked", f"torch itself diverged at step {len(best) + 1}")
    index = max(best, key=lambda index: best[index].error)
    error = best[index].error
    detail = f"step {index + 1}: {best[index].quantity} differs from torch's by {error:.1e}"
    if failed:
        detail += f" (limit {LIMIT:.0e}; {len(failed)} of {len(best)} steps are over it)"
    return Verdict("fail" if failed else "pass", detail, error)
