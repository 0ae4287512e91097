"""Carrying out the plan. A run that fails becomes a row, and the sweep goes on."""

import time
from collections.abc import Sequence

from dask.system import CPU_COUNT

from harness.experiment.plan import Run
from harness.experiment.settings import Settings
from harness.parity import Verdict, check_parity
from harness.progress import Progress
from harness.ranks import training
from harness.records import EpochRecord, RunRecord, summarise
from harness.results import ResultsWriter
from harness.workers import Workers
from impl.distributed import DistributedError

_RUN_ERRORS = (DistributedError, MemoryError)


class Sweep:
    def __init__(self, workers: Workers, results: ResultsWriter, progress: Progress) -> None:
        self._workers, self._results, self._progress = workers, results, progress
        self._verdicts: dict[Settings, Verdict] = {}
        self.parity_s = 0.0

    def run(self, groups: Sequence[tuple[Run, ...]]) -> None:
        for group in groups:
            for run in group:
                self._train(run)
            self._judge(group)

    def _train(self, run: Run) -> None:
        settings = run.settings
        self._progress.begin(run)
        epochs: list[EpochRecord] = []
        started, weights = time.perf_counter(), None
        try:
            ranks = self._workers.run(
                training.train,
                settings,
                self._workers.initial_state(settings),
                on_report=lambda _, epoch: self._progress.epoch_ended(epoch),
            )
        except _RUN_ERRORS as error:
            record = RunRecord("failed", f"{type(error).__name__}: {error}")
        else:
            wall_s = time.perf_counter() - started
            record, epochs = summarise(ranks, wall_s, settings.target_accuracy)
            weights = ranks[0].weights
        record.oversubscribed = settings.workers * settings.threads > CPU_COUNT
        self._results.add(run, record, epochs, weights)
        self._progress.end(record)

    def _judge(self, group: tuple[Run, ...]) -> None:
        """Give each run its verdict. The reference's is the worst of its partners'."""
        records = {run.settings: self._results.records[run] for run in group}
        reference = records.get(group[0].settings.reference())
        verdicts = []
        for settings, record in records.items():
            if record is reference:
                continue
            if reference is None:
                verdict = Verdict("unchecked", "the sweep has no torch run")
            elif "failed" in (record.status, reference.status):
                verdict = Verdict("unchecked", "a run of the pair failed")
            else:
                verdict = self._verdict_on(settings)
            verdicts.append(verdict)
            _enter(record, verdict)
        if reference:
            alone = Verdict("unchecked", "the sweep has no impl run")
            _enter(reference, max(verdicts, key=_severity, default=alone))
        self._results.write_tables()

    def _verdict_on(self, settings: Settings) -> Verdict:
        """Checked once for all repeats."""
        if settings not in self._verdicts:
            self._progress.begin_parity(settings)
            started = time.perf_counter()
            try:
                verdict = check_parity(self._workers, settings)
            except _RUN_ERRORS as error:
                verdict = Verdict("unchecked", f"the check could not finish: {error}")
            self.parity_s += time.perf_counter() - started
            self._verdicts[settings] = verdict
            self._progress.end_parity(verdict)
        return self._verdicts[settings]


def _severity(verdict: Verdict) -> tuple[int, float]:
    return ("pass", "unchecked", "fail").index(verdict.outcome), verdict.error or 0


def _enter(record: RunRecord, verdict: Verdict) -> None:
    record.parity, record.parity_error = verdict.outcome, verdict.error
    record.parity_detail = verdict.detail
