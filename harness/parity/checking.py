"""The driver's side of the parity check, which asks whether our step computes what torch's does.

Comparing final weights would not work: correct runs drift apart by rounding, and Adam hides a
gradient of the wrong scale. So both frameworks start every step from the same state, and losses,
gradients and updates are compared separately. `probing` has the functions that run on the ranks.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from harness.experiment.building import averaging_period
from harness.experiment.choices.schedules import NoSchedule, Plateau
from harness.experiment.settings import Settings
from harness.parity import probing
from harness.parity.probing import Discrepancy, Rounding, Step
from harness.results.records import Outcome
from harness.workers import Workers
from impl.data.order import batches, epoch_order

LIMIT = 1e-4  # the largest relative error that passes
STEPS = 10  # how many steps are compared
CHECKED_REPLICAS = 2  # A simulated run is checked on no more, since torch needs a process for each.
_WEIGHT_BYTES_AT_ONCE = 50 << 20  # limits the model's size times the steps in a chunk
_CANDIDATES = 16  # batches that the second retry chooses among
_SAMPLES_PER_RANK = 8  # different samples in such a batch

# Remarks in a verdict's detail, which the report searches for.
WITHOUT_DROPOUT = "dropout was switched off for the check"
WITHOUT_LINK = "checked without the link"
ON_FEW = f"checked on up to {CHECKED_REPLICAS} simulated replicas, without the link"
ORACLE_ON_CPU = "torch ran on the CPU for the check"
BY_DESIGN = "the strategy departs from torch by design"

R = TypeVar("R")
Discrepancies = dict[int, list[Discrepancy]]  # those of all ranks, by the step's index


@dataclass(frozen=True)
class Verdict:
    """The result of a parity check: its outcome, an explanation, and the worst relative error."""

    outcome: Outcome
    detail: str
    error: float | None = None


def check_parity(workers: Workers, settings: Settings) -> Verdict:
    """Compare a run's first training steps with those of its oracle in torch.

    The run is one of ours, or one of an exact strategy of torch. The check uses its worker count,
    transport and strategy. The outcome is "unchecked" if torch itself diverges, or if the model is
    one on which two correct frameworks would differ.
    """
    if wrong_rate := _check_rates(workers, settings):
        return wrong_rate
    worst: list[Discrepancy] = []  # by step
    retried: list[float] = []
    first, met_dropout = None, False
    for steps in _reference_chunks(workers, settings):
        first = first or steps[0]
        met_dropout |= any(step.met_dropout for step in steps)
        finite = list(itertools.takewhile(Step.is_finite, steps))
        found, errors = _check_steps(workers, settings, finite, first.norms())
        worst += found
        retried += errors
        if len(finite) < len(steps):
            break
    verdict = _verdict(worst)
    has_failed = verdict.outcome == "fail"
    if first and has_failed and (cause := _why_incomparable(workers, settings, first)):
        return Verdict("unchecked", cause)
    detail = verdict.detail
    if retried:
        detail += f"; {len(retried)} of {len(worst)} steps retried"
        detail += f", from errors up to {max(retried):.1e}"
    detail += f"; {ORACLE_ON_CPU}" * (workers.oracle(settings).device != settings.device)
    if remark := settings.optimizer.unchecked_step:
        detail += f"; {remark}"
    return replace(verdict, detail=detail + f"; {WITHOUT_DROPOUT}" * met_dropout)


def _reference_chunks(workers: Workers, settings: Settings) -> Iterator[list[Step]]:
    """Have torch take the steps of the check, and yield their records in chunks.

    Each record holds several copies of the model, so a larger model gets shorter chunks. Local SGD
    starts late in its period, so that the ranks average halfway through the check.
    """
    initial, chosen = workers.initial_state(settings), _batches(workers, settings)
    oracle, period = workers.oracle(settings), averaging_period(settings)
    start = [
        replace(initial, phase=-(STEPS // 2) % period if period <= settings.total_steps else 0)
    ]
    size = sum(weight.nbytes for weight in initial.weights.values())
    size *= 1 if oracle.strategy.name == "ddp" else oracle.workers
    count = max(1, _WEIGHT_BYTES_AT_ONCE // size)
    for first in range(0, len(chosen), count):
        chunk = chosen[first : first + count]
        steps = _joined(workers.run(probing.reference_steps, oracle, start, chunk))
        start = [each.after for each in steps[-1].by_rank]
        yield steps


def _joined(by_rank: list[list[Step]]) -> list[Step]:
    """Return rank 0's records, each with those of the other ranks that have returned any."""
    by_step = zip(*filter(None, by_rank), strict=True)
    return [replace(first, peers=tuple(others)) for first, *others in by_step]


def _check_steps(
    workers: Workers, settings: Settings, steps: list[Step], initial: probing.Norms
) -> tuple[list[Discrepancy], list[float]]:
    """Repeat torch's steps on our ranks, and retry those whose errors may be only rounding.

    The first retry has torch compute in float64, which rules out its own float32 sums. The second
    also uses a batch that stays away from the kinks of ReLU and max-pooling.

    Returns:
        The worst discrepancy of each step's last attempt, and the first attempt's error for each
        step that was retried.
    """

    def compare(by_index: dict[int, Step]) -> Discrepancies:
        if not by_index:
            return {}
        by_rank = workers.run(probing.compare_steps, settings, list(by_index.values()), initial)
        by_step = (list(itertools.chain(*ranks)) for ranks in zip(*by_rank, strict=True))
        return dict(zip(by_index, by_step, strict=True))

    def retry(candidates: dict[int, list[np.ndarray]]) -> Discrepancies:
        if not candidates:
            return {}
        starts = [([x.before for x in steps[i].by_rank], each) for i, each in candidates.items()]
        again = _joined(workers.run(probing.float64_steps, workers.oracle(settings), starts))
        return compare({i: x for i, x in zip(candidates, again, strict=True) if x.is_finite()})

    first = compare(dict(enumerate(steps)))
    imprecise = [i for i in first if _may_be_rounding(first[i], Rounding.SUMS)]
    in_float64 = retry({i: [steps[i].batch] for i in imprecise})
    # A kink changes at most one sample's gradient, which is about 1 / sqrt(n) of a batch's.
    slight = [i for i in in_float64 if max(in_float64[i]).error <= len(steps[i].batch) ** -0.5]
    kinked = [i for i in slight if _may_be_rounding(in_float64[i], Rounding.KINK)]
    away_from_kinks = retry(
        {i: _candidate_batches(steps[i].batch, workers, settings) for i in kinked}
    )

    last_attempts = first | in_float64 | away_from_kinks
    return list(map(max, last_attempts.values())), [max(first[i]).error for i in in_float64]


def _may_be_rounding(found: list[Discrepancy], cause: Rounding) -> bool:
    """Say whether a step is over the limit, but only in quantities that `cause` can affect."""
    over = [discrepancy for discrepancy in found if discrepancy.error > LIMIT]
    return bool(over) and all(cause in discrepancy.possible_causes for discrepancy in over)


def _candidate_batches(batch: np.ndarray, workers: Workers, settings: Settings) -> list[np.ndarray]:
    """Draw batches of the same size as `batch` that repeat just a few samples for each rank.

    Among the activations of many different samples, some always lie within rounding of a kink. With
    few samples, there is a good chance that none does.
    """
    random, size = np.random.default_rng(settings.seed), len(batch)
    count = min(size, _SAMPLES_PER_RANK * settings.workers)
    pool = batch if count < size else _samples(workers, settings)  # A small batch has no choice.
    positions = np.arange(size) * count // size
    return [random.choice(pool, count, False)[positions] for _ in range(_CANDIDATES)]


def _why_incomparable(workers: Workers, settings: Settings, step: Step) -> str | None:
    """Return a property of the model that would make correct frameworks differ, or None."""
    if not workers.run(probing.is_repeatable, workers.oracle(settings), step)[0]:
        return "the model draws random numbers other than for dropout"
    ours, theirs = _run_on_both(workers, settings, probing.unsaved_tensors)
    for name in sorted(ours.keys() & theirs.keys()):
        actual, expected = ours[name], theirs[name]
        if actual.shape != expected.shape or not np.allclose(actual, expected, LIMIT, LIMIT, True):
            return (
                f"the model's {name} differs between the frameworks, and is not in its state_dict. "
                "Register it as a persistent buffer"
            )
    return None


def _check_rates(workers: Workers, settings: Settings) -> Verdict | None:
    """Compare the learning rates of the entire run. Return a failing verdict, or None.

    The few steps of the main check would see too little of a schedule. The rates of `plateau`
    follow the run's losses, so they are not known in advance.
    """
    if isinstance(settings.lr_schedule, NoSchedule | Plateau):
        return None
    ours, theirs = _run_on_both(workers, settings, probing.rates)
    for step, (rate, expected) in enumerate(zip(ours, theirs, strict=True), 1):
        if not math.isclose(rate, expected, rel_tol=LIMIT, abs_tol=1e-12 * max(theirs[0], rate)):
            detail = f"step {step}: the learning rate is {rate:g}, but torch's is {expected:g}"
            return Verdict("fail", detail, abs(rate - expected) / (expected or rate))
    return None


def _run_on_both(workers: Workers, settings: Settings, probe: Callable[..., R]) -> tuple[R, R]:
    """Call `probe` on a single rank of each framework, and return our result and torch's."""
    theirs = workers.oracle(settings).plain().model_copy(update={"workers": 1})
    ours = theirs.model_copy(update={"framework": "impl", "device": settings.device})
    return workers.run(probe, ours)[0], workers.run(probe, theirs)[0]


def _samples(workers: Workers, settings: Settings) -> int:
    """Return how many samples the check draws on. Of data on a cluster, it has only a few."""
    return min(settings.train_samples, len(workers.datasets[settings.data_name].train.labels))


def _batches(workers: Workers, settings: Settings) -> list[np.ndarray]:
    """Return the sample indices of the batches to check.

    They are the first batches of the seed's order, and always include an epoch's last one, which
    may be short.
    """
    chosen: list[np.ndarray] = []
    for epoch in range(STEPS):
        order = epoch_order(_samples(workers, settings), settings.seed, epoch)
        *leading, last = batches(order, settings.batch_size)
        chosen += [*leading[: STEPS - 1], last]
    return chosen[:STEPS]


def _verdict(worst: list[Discrepancy]) -> Verdict:
    """Judge the worst discrepancy of each step. Too few steps mean that torch diverged."""
    failed = sum(discrepancy.error > LIMIT for discrepancy in worst)
    if not failed and len(worst) < STEPS:
        return Verdict("unchecked", f"torch itself diverged at step {len(worst) + 1}")
    step, largest = max(enumerate(worst, 1), key=lambda item: item[1].error)
    detail = f"step {step}: {largest.quantity} differs from torch's by {largest.error:.1e}"
    if failed:
        detail += f" (limit {LIMIT:.0e}; {failed} of {len(worst)} steps are over it)"
    return Verdict("fail" if failed else "pass", detail, largest.error)
