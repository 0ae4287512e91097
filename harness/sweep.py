"""Carrying out the plan. A run that fails becomes a row, and the sweep goes on."""

import time
from collections.abc import Sequence

from harness.dependence import worker_dependence
from harness.experiment.plan import Run
from harness.experiment.settings import ModelFile, Settings
from harness.parity import Verdict, check_parity
from harness.progress import Progress
from harness.ranks import training
from harness.records import EpochRecord, RunRecord, summarise
from harness.results import ResultsWriter
from harness.workers import Workers
from impl.distributed import DistributedError
from impl.parallel import SyncBatchNorm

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
            if obstacle := self._obstacle(settings):
                record = RunRecord("skipped", obstacle)
            else:
                ranks = self._workers.run(
                    training.train,
                    settings,
                    self._workers.initial_state(settings),
                    on_report=lambda _, epoch: self._progress.epoch_ended(epoch),
                )
                wall_s = time.perf_counter() - started
                record, epochs = summarise(ranks, wall_s, settings.target_accuracy)
                weights = ranks[0].weights
                record.depends_on_workers = self._dependence(settings)
        except _RUN_ERRORS as error:
            record = RunRecord("failed", f"{type(error).__name__}: {error}")
        record.oversubscribed = self._workers.is_oversubscribed(settings)
        self._results.add(run, record, epochs, weights)
        self._progress.end(record)

    def _obstacle(self, settings: Settings) -> str | None:
        """Why torch cannot do this run."""
        if settings.framework != "torch":
            return None
        if self._workers.are_threads:
            return "Torch needs a process for each rank, and these workers are threads."
        if isinstance(settings.model, ModelFile) and settings.workers > 1:
            modules = self._workers.our_model(settings).modules()
            if any(isinstance(module, SyncBatchNorm) for module in modules):
                return "Torch's SyncBatchNorm needs a GPU."
        return None

    def _dependence(self, settings: Settings) -> str | None:
        if not isinstance(settings.model, ModelFile):  # ours treat each sample alone
            return None
        try:
            model = self._workers.our_model(settings)
            return worker_dependence(model, self._workers.datasets[settings.dataset])
        except Exception:  # it trains, but only on batches of its own size, say
            return "unknown"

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
            elif reference.status == "skipped":
                verdict = Verdict("unchecked", "the torch run was skipped")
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
