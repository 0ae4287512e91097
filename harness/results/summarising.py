"""Computing a run's rows of the tables from what its ranks measured."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import median

import numpy as np

from harness.experiment.building import build_partition, replicas_of
from harness.experiment.choices.tasks import target_of
from harness.experiment.settings import Settings
from harness.ranks.training import RankResult
from harness.results.records import Curves, EpochRecord, EvaluationRecord, RunRecord
from harness.tasks.base import Direction
from harness.tasks.data import TaskData
from impl.train.sources.base import Deal
from impl.train.stats import Stats

_MB = 1e6


def summarise(
    ranks: Sequence[RankResult],
    wall_s: float,
    earlier_s: float,
    settings: Settings,
    better: Mapping[str, Direction | None],
) -> tuple[RunRecord, Curves]:
    """Combine the ranks' measurements into the record of a run, and its curves.

    `wall_s` is how long the driver waited for the run, and `earlier_s` the time that earlier
    commands spent training it. `better` says which way each metric improves. The status is
    "diverged" if the last loss is not finite, and "failed" if the ranks' final weights differ.
    """
    first, samples = ranks[0], settings.train_samples
    curves = Curves(list(_epochs(first)), list(_evaluations(first, samples)))
    trained = [epoch.train for epoch in first.epochs]
    total = sum(trained, Stats())
    total_s = total.seconds + sum(evaluation.seconds for evaluation in first.evaluations)
    # An epoch that `steps` has cut short counts only if it is the only one, and is then scaled up.
    whole = [stats for stats in trained if stats.samples == samples] or trained
    scale = settings.steps_per_epoch / min(settings.steps_per_epoch, settings.total_steps)
    peaks = [rank.peak_rss_bytes / _MB for rank in ranks if rank.peak_rss_bytes]
    record = RunRecord(
        "ok",
        train_loss=curves.epochs[-1].train_loss,
        epoch_time_s=scale * median(stats.seconds for stats in whole),
        training_time_s=total.seconds,
        total_time_s=total_s,
        startup_s=None if settings.is_simulated else wall_s + earlier_s - total_s,
        wall_time_s=wall_s,
        staleness=total.staleness / total.stale_updates if total.stale_updates else None,
        cpu_percent=max((100 * x.cpu_s / x.wall_s for x in ranks if x.cpu_s), default=None),
        peak_rss_mb=max(peaks, default=None),
        peak_rss_mb_by_rank=json.dumps([round(peak, 1) for peak in peaks]) if peaks else None,
        transport_used=first.transport,
        algorithm_used=_algorithms_used(ranks),
        compiled={rank.compiled for rank in ranks} - {None} == {True},
        eager_reason=next(filter(None, (rank.eager_reason for rank in ranks)), None),
    )
    if first.evaluations:  # A run may diverge before its first.
        record.figures = first.figures[-1]
        record.test_samples = first.evaluations[-1].scores["test"].samples
    _note_target(record, first, curves, settings, better)

    if gpus := dict.fromkeys(rank.gpu for rank in ranks if rank.gpu):
        record.gpus, record.gpu = len(gpus), " + ".join(dict.fromkeys(x.name for x in gpus))
        record.gpu_memory_mb = max(rank.gpu_bytes or 0 for rank in ranks) / _MB

    summed, count = sum(whole, Stats()), len(whole) / scale
    if first.measured.payload:
        record.allreduce_mb_per_epoch = scale * median(x.payload_bytes for x in whole) / _MB
    if first.measured.sent:
        record.sent_mb_per_epoch = summed.sent_bytes / count / _MB
    if first.measured.waiting:
        record.communication_s = summed.communication_s / count
        record.compute_s = summed.compute_s / count

    if not math.isfinite(curves.epochs[-1].train_loss):
        problem = f"The loss was {record.train_loss} in epoch {len(trained)}"
        record.status, record.error = "diverged", f"{problem}. Lower optimizer.lr."
    elif not math.isfinite(test_loss := record.figures["test_loss"]):
        record.status = "diverged"
        record.error = f"The test loss was {test_loss} after the last step. Lower optimizer.lr."
    elif len(digests := {x for rank in ranks for x in rank.digests.items()}) > len(dict(digests)):
        record.status, record.error = "failed", "The ranks ended with different weights."
    return record, curves


def labels_by_rank(settings: Settings, data: TaskData) -> str | None:
    """Count each replica's samples by class, as JSON. It is None without a partition of classes."""
    labels, partitioned = data.train.labels, build_partition(settings, data)
    if not partitioned or labels.ndim > 1 or labels.dtype.kind != "i":
        return None
    deal = Deal(0, replicas_of(settings), settings.batch_size)
    shares = partitioned.shares(np.arange(settings.train_samples), deal, settings.seed)
    counts = (np.bincount(x[x >= 0], minlength=data.num_classes) for x in map(labels.take, shares))
    return json.dumps([each.tolist() for each in counts], separators=(",", ":"))


def _epochs(rank: RankResult) -> Iterator[EpochRecord]:
    """Yield the rows of epochs.csv. An epoch has an accuracy if it ended with an evaluation."""
    accuracies = {
        (evaluation.epoch, evaluation.train.samples): figures.get("test_accuracy")
        for evaluation, figures in zip(rank.evaluations, rank.figures, strict=True)
    }
    for result in rank.epochs:
        stats = result.train
        yield EpochRecord(
            result.epoch,
            stats.means["loss"],
            accuracies.get((result.epoch, stats.samples)),
            stats.seconds,
            stats.payload_bytes / _MB if rank.measured.payload else None,
            stats.sent_bytes / _MB if rank.measured.sent else None,
        )


def _evaluations(rank: RankResult, epoch_samples: int) -> Iterator[EvaluationRecord]:
    """Yield the rows of evaluations.csv, whose times and bytes count from the start of the run."""
    before_epoch = list(accumulate((epoch.train for epoch in rank.epochs), initial=Stats()))
    earlier_sum = earlier_denominator = 0.0
    for evaluation, figures in zip(rank.evaluations, rank.figures, strict=True):
        total = before_epoch[evaluation.epoch - 1] + evaluation.train
        loss_sum, denominator = total.sums["loss"], total.denominators["loss"]
        counted = denominator - earlier_denominator
        yield EvaluationRecord(
            evaluation.steps,
            total.samples / epoch_samples,
            total.seconds,
            total.sent_bytes / _MB if rank.measured.sent else None,
            (loss_sum - earlier_sum) / counted if counted else math.nan,
            figures,
        )
        earlier_sum, earlier_denominator = loss_sum, denominator


def _note_target(
    record: RunRecord,
    rank: RankResult,
    curves: Curves,
    settings: Settings,
    better: Mapping[str, Direction | None],
) -> None:
    """Fill in when the run's first evaluation met its target, if it has one and met it."""
    if not (target := target_of(settings.columns())):
        return
    sign, evaluating_s = 1 if better[target.metric] == "higher" else -1, 0.0
    for evaluation, row in zip(rank.evaluations, curves.evaluations, strict=True):
        evaluating_s += evaluation.seconds
        if sign * row.figures.get(f"test_{target.metric}", math.nan) >= sign * target.value:
            record.steps_to_target, record.epochs_to_target = row.step, evaluation.epoch
            record.time_to_target_s = row.training_time_s + evaluating_s
            return


def _algorithms_used(ranks: Sequence[RankResult]) -> str | None:
    """Name the all-reduce algorithms that a run used, most bytes first, or None over gloo."""
    if ranks[0].algorithms is None:
        return None
    payloads = sum((Counter(rank.algorithms) for rank in ranks), Counter[str]())
    return " + ".join(name for name, _ in payloads.most_common()) or "none"
