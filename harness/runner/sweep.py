"""Carries out the plan's runs. A run that fails becomes a row, and the sweep goes on.

Real runs go one at a time. Simulated ones then go side by side, each driven by a thread. Only the
caller's thread writes the tables.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from harness.experiment.building import build_strategy, our_engine, own_generator, replicas_of
from harness.experiment.choices.base import Choice
from harness.experiment.choices.models import CNN, GPT, MLP
from harness.experiment.choices.strategies import DDP, Counterpart
from harness.experiment.counterparts import ALIKE, EXACT, UNLIKE, for_torch, reference_name
from harness.experiment.plan import Run
from harness.experiment.settings import Settings
from harness.parity.checking import (
    BY_DESIGN,
    CHECKED_REPLICAS,
    ON_FEW,
    WITHOUT_LINK,
    Verdict,
    check_parity,
)
from harness.ranks.adapter import Arrays
from harness.results.records import Curves, RunRecord
from harness.results.summarising import labels_by_rank, summarise
from harness.results.writing import ResultsWriter
from harness.runner.attempts import Attempts
from harness.runner.dependence import worker_dependence
from harness.runner.progress import Progress
from harness.workers import Workers
from impl.errors import DistributedError, SchedulerLostError
from impl.launcher.process import interrupts_deferred
from impl.train.driver import with_retries

_RUN_ERRORS = (DistributedError, MemoryError)
_SKIPPED = Verdict("unchecked", "the run was skipped")
_ALONE = Verdict("unchecked", "no run of impl was checked against it")


@dataclass
class _Outcome:
    """What the training of a run has left to be stored."""

    run: Run
    attempts: Attempts
    record: RunRecord
    curves: Curves = field(default_factory=Curves)
    weights: Arrays | None = None


class Sweep:
    """Trains each run that has no result yet, checks parity, and adds up the real time of both.

    With `wants_torch`, simulated runs are checked against torch too.
    """

    def __init__(
        self, workers: Workers, results: ResultsWriter, progress: Progress, *, wants_torch: bool
    ) -> None:
        self._workers, self._results, self._progress = workers, results, progress
        self._wants_torch = wants_torch
        self._verdicts: dict[Settings, Verdict] = {}
        self.training_s = self.simulating_s = self.parity_s = 0.0

    def run(self, groups: Sequence[tuple[Run, ...]]) -> None:
        """Train the runs of each group, and then give that group its parity verdicts."""
        simulated = [group for group in groups if group[0].settings.is_simulated]
        for group in (group for group in groups if not group[0].settings.is_simulated):
            for run in filter(self._is_due, group):
                self._store(self._train(run))
            self._check_parity(group)
        if due := [run for group in simulated for run in filter(self._is_due, group)]:
            self._simulate(due)
        for group in simulated:
            self._check_parity(group)

    def _is_due(self, run: Run) -> bool:
        """Say whether a run is yet to be trained. If it is not, show its earlier result."""
        if record := self._results.records.get(run):
            self._progress.end(run, record, is_earlier=True)
        return not record

    def _simulate(self, runs: list[Run]) -> None:
        """Train simulated runs side by side, and store each as it ends."""
        started = time.perf_counter()
        with self._workers.simulating() as hosts:
            threads = ThreadPoolExecutor(hosts.limit, "rankwise-run")
            try:
                for training in as_completed(threads.submit(self._train, run) for run in runs):
                    self._store(training.result())
            finally:  # After Ctrl-C, the runs that are under way keep their checkpoints.
                with interrupts_deferred():
                    threads.shutdown(wait=False, cancel_futures=True)
                    hosts.stop()
                    threads.shutdown()
        self.simulating_s = time.perf_counter() - started

    def _train(self, run: Run) -> _Outcome:
        """Train one run, whether it then succeeds, fails or is skipped."""
        self._progress.begin(run)
        settings, folder, started = run.settings, self._results.run_folder(run), time.perf_counter()
        attempts = Attempts(self._workers, run, folder, self._progress)
        try:
            if obstacle := self._workers.obstacle(settings):
                return _Outcome(run, attempts, RunRecord("skipped", obstacle))
            ranks, weights = attempts.train()
        except SchedulerLostError:
            raise
        except _RUN_ERRORS as error:
            return _Outcome(run, attempts, RunRecord("failed", f"{type(error).__name__}: {error}"))
        times = time.perf_counter() - started, attempts.earlier_s
        record, curves = summarise(ranks, *times, settings, self._results.metrics)
        if ranks[0].timeline:
            folder.write_timeline(ranks[0].timeline)
        if record.status == "failed":  # Resuming would hide that the ranks differ.
            folder.checkpoints.clear()
        return _Outcome(run, attempts, record, curves, weights)

    def _store(self, outcome: _Outcome) -> None:
        """Complete a run's record with what its settings tell, and add it to the results."""
        run, record, attempts = outcome.run, outcome.record, outcome.attempts
        settings, data = run.settings, self._workers.datasets[run.settings.data_name]
        if record.total_time_s is not None:
            self.training_s += (
                0 if settings.is_simulated else record.total_time_s - attempts.earlier_s
            )
            causes = ["partition"] * (settings.partition.name != "none" or bool(data.on_cluster))
            causes += filter(None, [None if settings.shards else self._dependence(settings)])
            record.depends_on_workers = " and ".join(causes) or None
            record.labels_by_rank = labels_by_rank(settings, data)
        shares_gpus = record.gpus is not None and record.gpus < settings.workers
        record.oversubscribed = shares_gpus or self._workers.is_oversubscribed(settings)
        record.restarts, record.computed_by = attempts.restarts, settings.computed_by
        record.simulated = settings.is_simulated
        if settings.framework == "torch":
            record.reference = reference_name(settings.columns())
        else:
            record.why_plain_ddp = for_torch(settings, data).why_plain
        self._results.add(
            run, record, outcome.curves, outcome.weights, is_resumed=attempts.is_resumed
        )
        self._progress.end(run, record)

    def _dependence(self, settings: Settings) -> str | None:
        """Say why the model's result depends on the number of workers, or None if it does not."""
        if isinstance(settings.model, MLP | CNN | GPT):
            return None  # These treat each sample alone.
        try:
            model, data = (
                self._workers.our_model(settings),
                self._workers.datasets[settings.data_name],
            )
            with own_generator(settings):
                return worker_dependence(model, data, our_engine(settings))
        except Exception:  # The model may run only on batches of its own size, for example.
            return "unknown"

    def _check_parity(self, group: tuple[Run, ...]) -> None:
        """Give each run of a group its parity verdict.

        A torch run that ours were checked against gets the worst of their verdicts. One that is
        under an exact strategy is itself checked against plain DDP.
        """
        records = {run.settings: self._results.records[run] for run in group}
        theirs = {x: record for x, record in records.items() if x.framework == "torch"}
        references = list(theirs.values())
        verdicts: defaultdict[Choice, list[Verdict]] = defaultdict(list)  # by the oracle's strategy
        for settings, record in records.items():
            if settings in theirs:
                continue
            if record.status == "skipped":
                _set_verdict(record, _SKIPPED)
            elif deviation := self._deviation(settings):
                _set_verdict(record, Verdict("unchecked", f"{BY_DESIGN}: {deviation}"))
            else:
                _set_verdict(record, verdict := self._judge(settings, record, references))
                is_alike = settings.strategy.name in ALIKE
                verdicts[settings.strategy if is_alike else DDP].append(verdict)
        for settings, record in theirs.items():
            choice = settings.strategy
            if record.status == "skipped":
                verdict = _SKIPPED
            elif choice.name in EXACT and len(theirs) < len(records):
                verdict = self._judge(settings, record, references)
            else:
                checked = verdicts[choice.ours if isinstance(choice, Counterpart) else choice]
                verdict = max(checked, key=_severity, default=_ALONE)
            _set_verdict(record, verdict)
        self._results.update(group)

    def _deviation(self, settings: Settings) -> str | None:
        """Say how one of our strategies departs from anything that torch runs, or return None."""
        if not (deviation := build_strategy(settings).deviation):
            return None
        name = for_torch(settings, self._workers.datasets[settings.data_name]).strategy.name
        return None if name in ALIKE else UNLIKE.get(name, deviation)

    def _judge(self, settings: Settings, record: RunRecord, theirs: list[RunRecord]) -> Verdict:
        """Check a run, or say why it cannot be. `theirs` are its group's torch runs."""
        if not (theirs or (settings.is_simulated and self._wants_torch)):
            return Verdict("unchecked", "the sweep has no torch run")
        if settings.is_simulated:
            settings = _on_few_ranks(settings)
        if record.parity != "unchecked":  # An earlier command has checked it.
            return Verdict(record.parity, record.parity_detail, record.parity_error)
        if self._workers.obstacle(self._workers.oracle(settings)):
            return Verdict("unchecked", "the torch run was skipped")
        if record.status == "failed" or {x.status for x in theirs} == {"failed"}:
            return Verdict("unchecked", "a run of the pair failed")
        if unit := self._statistics_unit(settings):
            reason = f"batch statistics are by {unit} here, and by worker in torch"
            return Verdict("unchecked", reason)
        plain = settings.undelayed()
        if settings.framework == "torch":  # One check serves all backends.
            plain = settings.reference().model_copy(update={"strategy": settings.strategy})
        verdict = self._parity_of(plain)
        if settings.is_simulated:
            return replace(verdict, detail=f"{verdict.detail}; {ON_FEW}")
        if plain.link != settings.link:  # On the slow link, the check would take minutes.
            return replace(verdict, detail=f"{verdict.detail}; {WITHOUT_LINK}")
        return verdict

    def _statistics_unit(self, settings: Settings) -> str | None:
        """Name what the model takes batch statistics over, if that is not the same in torch."""
        chosen, unit = settings.strategy, None
        if settings.shards not in (None, settings.workers):
            unit = "shard"
        elif chosen.name == "pipeline" and chosen.options()["micro_batches"] > 1:
            unit = "micro-batch"
        return unit if unit and "batch statistics" in (self._dependence(settings) or "") else None

    def _parity_of(self, settings: Settings) -> Verdict:
        """Run the parity check for these settings, or reuse its verdict from another repeat."""
        if settings not in self._verdicts:
            self._progress.begin_parity(settings)
            started = time.perf_counter()
            try:
                check = functools.partial(check_parity, self._workers, settings)
                verdict = with_retries(check, self._progress.worker_lost)
            except SchedulerLostError:
                raise
            except _RUN_ERRORS as error:
                verdict = Verdict("unchecked", f"the check could not finish: {error}")
            self.parity_s += time.perf_counter() - started
            self._verdicts[settings] = verdict
            self._progress.end_parity(verdict)
        return self._verdicts[settings]


def _on_few_ranks(settings: Settings) -> Settings:
    """Return the settings with no more replicas than are checked, each split as in the run."""
    replicas = replicas_of(settings)
    workers = settings.workers // replicas * min(replicas, CHECKED_REPLICAS)
    return settings.model_copy(update={"workers": workers})


def _severity(verdict: Verdict) -> tuple[int, float]:
    """Return a key that orders verdicts from the best to the worst."""
    return ("pass", "unchecked", "fail").index(verdict.outcome), verdict.error or 0


def _set_verdict(record: RunRecord, verdict: Verdict) -> None:
    """Copy a verdict into the parity columns of a run's record."""
    record.parity, record.parity_error = verdict.outcome, verdict.error
    record.parity_detail = verdict.detail
