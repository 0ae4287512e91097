"""One run, through as many lost workers as it meets. Ours go on from a checkpoint."""

from typing import Any

from harness.experiment.settings import Settings
from harness.progress import Progress
from harness.ranks import training
from harness.run_folder import RunFolder
from harness.workers import Workers
from impl.distributed.errors import WorkerLostError
from impl.distributed.launcher.watch import Supervisor
from impl.train.recovery import surviving
from impl.train.state import seconds_spent


class Attempts:
    """Always on the run's own number of workers, or its figures would be mislabelled."""

    def __init__(
        self, workers: Workers, settings: Settings, folder: RunFolder, progress: Progress
    ) -> None:
        self._workers, self._settings, self._folder = workers, settings, folder
        self._progress = progress
        self._checkpoint = folder.newest_checkpoint()
        self.is_resumed = self._checkpoint is not None
        self.restarts = int(self.is_resumed)
        self.earlier_s = seconds_spent(self._checkpoint) if self._checkpoint else 0.0

    def train(self) -> list[training.RankResult]:
        return surviving(self._attempt, self._steps, self._on_loss)

    def _attempt(self) -> list[training.RankResult]:
        if self._checkpoint:
            self._progress.resume(self._steps())
        return self._workers.run(
            training.train,
            self._settings,
            self._workers.initial_state(self._settings),
            self._checkpoint,
            supervisor=Supervisor(self._progress.epoch_ended, self._keep),
        )

    def _keep(self, by_rank: list[Any]) -> None:
        self._checkpoint = by_rank[0]
        self._folder.checkpoints.save(by_rank[0])

    def _steps(self) -> int:
        return int(self._checkpoint["steps"]) if self._checkpoint else 0

    def _on_loss(self, error: WorkerLostError) -> None:
        self.restarts += 1
        self._progress.worker_lost(error)
