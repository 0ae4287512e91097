"""Live progress: a bar on a terminal, plain lines in a log.

It redraws only when something has happened, so that it takes no time from the ranks.
"""

from collections.abc import Sequence
from typing import Any, Self

import rich.progress
from rich.console import Console

from harness.experiment.plan import Run
from harness.experiment.settings import Settings
from harness.labels import Condenser, label, varying
from harness.parity import ORACLE_ON_CPU, WITHOUT_DROPOUT, Verdict
from harness.ranks.trainee import Epoch
from harness.records import RunRecord


class Progress:
    def __init__(self, console: Console, runs: Sequence[Run]) -> None:
        self._console, self._total, self._done = console, len(runs), 0
        cells = [run.settings.columns() for run in runs]
        self._condensed = Condenser(cells)
        self._axes = varying(list(map(self._condensed, cells)))
        self._repeated = any(run.repeat for run in runs)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=self._total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def begin(self, run: Run) -> None:
        self._run = run
        repeat = f" repeat={run.repeat}" if self._repeated else ""
        self._title = f"{run.settings.framework} {self._label(run.settings)}{repeat}".strip()
        self._show(self._title)

    def epoch_ended(self, epoch: Epoch) -> None:
        epochs = self._run.settings.epochs
        text = f"{self._title}: epoch {epoch.epoch}/{epochs}, loss {epoch.train_loss:.4g}"
        self._show(text, epoch.epoch / epochs)
        if not self._console.is_terminal:
            self._say(f"  {text}")

    def resume(self, steps: int) -> None:
        self._say(f"  {self._title}: going on from step {steps}")

    def worker_lost(self, error: Exception) -> None:
        self._say(f"  {self._title}: {str(error).splitlines()[0]} Trying again.")

    def end(self, record: RunRecord, *, is_earlier: bool = False) -> None:
        self._done += 1
        earlier = " (finished earlier)" * is_earlier
        if record.status == "ok":
            outcome = f"{record.test_accuracy:.2%}, {record.epoch_time_s:.3f} s per epoch"
        else:
            outcome = f"{record.status}. {record.error}"
        self._say(f"[{self._done}/{self._total}] {self._title}: {outcome}{earlier}")

    def begin_parity(self, settings: Settings) -> None:
        self._title = f"parity {self._label(settings)}".strip()
        self._show(self._title)

    def end_parity(self, verdict: Verdict) -> None:
        detail = verdict.detail
        if verdict.outcome == "pass":
            remark = "".join(f"; {x}" for x in (ORACLE_ON_CPU, WITHOUT_DROPOUT) if x in detail)
            detail = f"worst error {verdict.error:.1e}{remark}"
        self._say(f"{self._title}: {verdict.outcome}, {detail}")

    def _label(self, settings: Settings) -> str:
        return label(self._condensed(settings.columns()), self._axes)

    def _show(self, text: str, fraction: float = 0) -> None:
        self._bar.update(
            self._task, completed=self._done + fraction, description=text, refresh=True
        )

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)
