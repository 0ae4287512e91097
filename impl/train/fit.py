"""What `Trainer.fit` and `Trainer.evaluate` do: drive the ranks, with callbacks and a monitor."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from impl.arguments import check_int
from impl.autograd.methods.conversion import to_device
from impl.errors import WorkerLostError
from impl.files import lock_folder
from impl.launcher.job_monitor import Supervisor
from impl.nn import Parameter
from impl.parallel.base import splits_model
from impl.parallel.data.ddp import DDP
from impl.parallel.objective import MISWEIGHTED
from impl.train import worker
from impl.train.callbacks import Callback
from impl.train.checkpoints import Checkpoint, Checkpoints
from impl.train.config import LoopConfig
from impl.train.driver import Driver, scatter, with_retries
from impl.train.elastic import ElasticWorkers
from impl.train.executor import Cached
from impl.train.modes import is_all_in_eval, modes_of, restore_modes, start_training
from impl.train.monitor.monitor import Monitor
from impl.train.parameters import groups_of
from impl.train.python_state.changes import Changes
from impl.train.python_state.digests import digest
from impl.train.python_state.module_state import ValueRequest
from impl.train.python_state.snapshot import Key
from impl.train.sources.base import BatchSource
from impl.train.user_objects import UserObjects


class Fit(Driver):
    """Runs one attempt after another, until the last epoch has ended or the fit is stopped.

    An attempt ends early with a lost worker, a resize, or a callback's change to the training.
    `trainer` is only handed to the callbacks. `cleanup` undoes what the fit sets up.
    """

    def __init__(
        self,
        objects: UserObjects,
        workers: ElasticWorkers,
        monitor: Monitor,
        data: tuple[BatchSource, BatchSource | None],
        config: LoopConfig,
        callbacks: Sequence[Callback],
        trainer: Any,
        folder: Path | None,
        checkpoint_every: int | None,
        cleanup: ExitStack,
    ) -> None:
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"a callback must be an instance of Callback, not {callback!r}")
        self._objects, self._workers, self._monitor, self._data = objects, workers, monitor, data
        self._callbacks, self._trainer, self._cleanup = callbacks, trainer, cleanup
        self._step_callbacks = [x for x in callbacks if type(x).on_step is not Callback.on_step]
        pauses = [check_int("a callback's every", x.every) for x in self._step_callbacks]
        self.config = replace(config, pauses=[*pauses, checkpoint_every])
        model = objects.state.model
        objects.follow_parameters(monitor)
        if is_all_in_eval(model):
            cleanup.callback(model.eval)
        start_training(model)
        changes = objects.changes = objects.changes or Changes(objects.state, objects.scoring)
        state, strategy = objects.state, objects.spec.strategy
        checkpoints = Checkpoints(folder) if folder else None
        super().__init__(state, strategy, checkpoints, checkpoint_every, monitor._receive, changes)
        self.resumed = self._checkpoint_to_resume()

    def train(self, retries: int) -> None:
        """Carry out the whole fit, from any checkpoint to the callbacks' `on_fit_end`."""
        self.start(self.resumed)
        self._objects.follow_parameters(None)
        self._objects.is_half_resumed = False
        data, validation = self._data
        cached = Cached("train", data), Cached("validation", validation) if validation else None
        while self.state.epoch < self.config.epochs and not self.is_stopped:
            try:
                self.run(functools.partial(self._attempt, cached), self._warn_of_loss, retries)
            except BaseException as error:
                self._monitor._note(f"stopped by {type(error).__name__}: {error}")
                raise
        self.save_checkpoint()  # A stop between two attempts meets no pause.
        for callback in self._callbacks:
            callback.on_fit_end(self._trainer)
        self._objects.changes = None

    def on_start(self) -> list[Key]:
        """Open the monitor's displays, and call the callbacks' `on_fit_start`."""
        state, monitor, (data, validation) = self.state, self._monitor, self._data
        self._objects.is_half_resumed = bool(self.resumed)
        if self.resumed and state.order != (order := self.config.order(data.description)):
            monitor._warn(f"{self.resumed.path} was trained on {state.order}, and this is {order}.")
        monitor._follow(state)
        names = self._objects.rank_spec(data).objective.names(training=True)
        splits = ["train", "validation"] if validation else ["train"]
        columns = [f"{split}_{name}" for split in splits for name in names]
        last = self.config.epochs
        self._cleanup.enter_context(monitor._watching(columns, min(state.epoch, last), last))
        if self.resumed:
            monitor._note(f"resumed from {self.resumed.path}")
        return self._call([callback.on_fit_start for callback in self._callbacks])[0]

    def on_pause(self) -> None:
        """Call the callbacks that are due. If they change the training, new ranks must start."""
        state = self.state
        self._monitor._follow(state)
        if not state.step:
            self._workers.executor.log_event({"step": state.steps, **self._monitor.epochs[-1]})
            if math.isnan(state.history[-1].train.seconds):
                self._monitor._warn(
                    f"Epoch {state.epoch} has no time or speed, since a part of it was simulated "
                    "and a part was real. To time an epoch, resume it with the same transport."
                )
        due = [x.on_step for x in self._step_callbacks if state.is_at_multiple_of([x.every])]
        due += [] if state.step else [callback.on_epoch_end for callback in self._callbacks]
        if not due:
            return
        before = digest(state.view())
        changed, is_reshaped = self._call(due)
        for name in self.changes.unsavable(changed) if self.checkpoints else ():
            self._monitor._warn_once(
                f"A callback changed {name}, which is not plain data, so checkpoints cannot hold "
                "it. Make that change again in on_fit_start when the trainer has resumed."
            )
        if changed or is_reshaped or digest(state.view()) != before:
            self.end_attempt()
            self.remember()

    def roll_back(self) -> None:
        """Return the user's objects and the monitor to the last pause."""
        super().roll_back()
        self._objects.follow_parameters(None)
        self._monitor._follow(self.state)

    def answer(self, questions: list[Any]) -> Any:
        """Answer the ranks, which may also ask for the globals of the user's modules."""
        if isinstance(questions[0], ValueRequest):
            return self._spec.module_state.answer(questions)
        return super().answer(questions)

    def _attempt(self, data: Sequence[Cached | None]) -> None:
        """Run one job, on the user's objects as they are now."""
        if self.is_stopped:  # A worker was lost while the fit was stopping.
            return
        self._spec, args = self._objects.rank_spec(*self._data), (*data, self.config)
        self._workers.run(
            worker.train, self._spec, args, self.supervisor, self._monitor, self.roll_back
        )

    def _warn_of_loss(self, error: WorkerLostError) -> None:
        self._monitor._warn_of_loss(error, self.state.steps)

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        """Lock the folder, and return its newest checkpoint if that is ahead of the state."""
        if not self.checkpoints:
            return None
        self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
        self._cleanup.enter_context(lock_folder(self.checkpoints.folder))
        newest = self.checkpoints.newest()
        is_further = newest and newest.state["steps"] > self.state.steps
        return newest if is_further or self._objects.is_half_resumed else None

    def _call(self, methods: Sequence[Callable[[Any], None]]) -> tuple[list[Key], bool]:
        """Call callbacks' methods. Return the attributes that changed, and whether layers did."""
        model, structure = self.state.model, self._structure()
        self.changes.reset_baseline()
        for method in methods:
            modes = modes_of(model)
            method(self._trainer)
            if is_all_in_eval(model):  # The callback has only evaluated the model.
                restore_modes(model, modes)
        self._objects.follow_parameters(self._monitor)
        is_reshaped = self._structure() != structure
        self.changes.has_reshaped |= is_reshaped
        return self.changes.detect() if methods else [], is_reshaped

    def _structure(self) -> list[Any]:
        """Return a value that changes when tensors or parameter groups are added or replaced."""
        tensors = self.state.model.state_dict(keep_vars=True).items()
        named = [(k, x._array.shape, isinstance(x, Parameter) and x._version) for k, x in tensors]
        return [named, *([x._version for x in group] for group in groups_of(self.state.optimizer))]


def evaluate(
    objects: UserObjects,
    workers: ElasticWorkers,
    monitor: Monitor,
    samples: BatchSource,
    batch_size: int,
    retries: int,
    in_callback: bool,
) -> dict[str, float]:
    """Score the samples on the workers. In a callback they are taken, so this process does it."""
    objects.follow_parameters(monitor)
    spec, state = objects.rank_spec(samples), objects.state
    if in_callback or not splits_model(spec.strategy):
        spec = replace(spec, strategy=DDP())
    weights = {"model": to_device(state.model.state_dict(), "cpu")}

    def answer(questions: list[Any]) -> Any:
        if isinstance(questions[0], ValueRequest):
            return spec.module_state.answer(questions)
        return scatter(weights, questions)

    supervisor = Supervisor(monitor._receive, answer)
    args = Cached("validation", samples), batch_size
    if in_callback:
        alone = replace(spec, transport="auto", link=None, compute=None)
        stats = workers.executor.run_here(worker.evaluate, (alone, *args), supervisor)
    else:
        stats = with_retries(
            lambda: workers.run(worker.evaluate, spec, args, supervisor, monitor),
            lambda error: monitor._warn_of_loss(error, state.steps),
            lambda: state.steps,
            retries,
        )
    if stats.misweighted:
        monitor._warn_once(MISWEIGHTED)
    return stats.means
