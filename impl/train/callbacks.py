"""Code of the user's that steers a fit. It runs in the caller's process, while the ranks wait."""

from __future__ import annotations

import copy
import math
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import impl
from impl.serialization.container import File
from impl.torch_objects import weights_for
from impl.train.monitor.monitor import best_row
from impl.train.parameters import shapes_of

if TYPE_CHECKING:
    from impl.train.trainer import Trainer

Mode = Literal["min", "max"] | None


class Callback:
    """Code of yours that watches or steers a fit. Subclass it, and override any of its methods.

    They run in your process while the ranks wait. The trainer's model and optimiser are then up to
    date, and what you change in them counts from the next step. `on_step` is called every `every`
    steps, by default 1, and each call fetches the full state from the workers.

    Examples:
        >>> from impl.train import Callback, Trainer
        >>> class HalveRate(Callback):
        ...     def on_epoch_end(self, trainer):
        ...         trainer.optimizer.param_groups[0]["lr"] /= 2
        >>> model = nn.Linear(2, 1)
        >>> with Trainer(model, impl.optim.SGD(model.parameters(), 0.1), nn.MSELoss(), 1) as t:
        ...     monitor = t.fit((impl.ones(8, 2), impl.ones(8, 1)), 3, 4, callbacks=[HalveRate()])
        >>> [row["lr"] for row in monitor.epochs]
        [0.1, 0.05, 0.025]
    """

    every = 1  # The steps between calls of `on_step`.

    def on_fit_start(self, trainer: Trainer) -> None:
        """Act before the fit's first step, and after any checkpoint has been loaded."""

    def on_step(self, trainer: Trainer) -> None:
        """Act after every `every` steps."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Act after each epoch and its validation, before its checkpoint is written."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Act after the fit's last step. This is not called if the fit raises."""


class EarlyStopping(Callback):
    """Stops a fit once a metric has not improved for several epochs.

    Args:
        metric: A column of the monitor's epochs.
        patience: How many epochs in a row may fail to improve on the best.
        min_delta: The margin by which an epoch must beat the best to count as an improvement.
        mode: "min" or "max". By default a loss or a time is best when lowest, and all else highest.
    """

    def __init__(
        self,
        metric: str = "validation_loss",
        patience: int = 3,
        min_delta: float = 0,
        mode: Mode = None,
    ) -> None:
        if not (patience >= 1 and min_delta >= 0):
            raise ValueError("patience must be 1 or more, and min_delta 0 or more")
        self.metric, self.patience, self.min_delta, self.mode = metric, patience, min_delta, mode

    def on_fit_start(self, trainer: Trainer) -> None:
        """Check that the fit measures the metric, and repeat a stop from before a resumption."""
        trainer.monitor._require(self.metric, self.mode)
        if trainer.resumed and trainer.epoch > trainer.first_epoch:  # It may have stopped here.
            self.on_epoch_end(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Stop if patience has run out. This goes by the history alone, which checkpoints hold."""
        _warn_of_nan(self, trainer)
        rows = trainer.monitor.epochs[trainer.first_epoch :]
        best = best_row(rows, self.metric, self.mode, self.min_delta)
        if trainer.epoch - (best["epoch"] if best else trainer.first_epoch) >= self.patience:
            trainer.stop()


class KeepBest(Callback):
    """Keeps the weights of a fit's best epoch, and saves that model.

    Args:
        path: Where the model is saved. If the trainer has a folder of checkpoints, the default is
            best.safetensors in it.
        metric: A column of the monitor's epochs.
        mode: "min" or "max". By default a loss or a time is best when lowest, and all else highest.
        restore: Whether the model gets the best weights back when the fit ends.

    Attributes:
        weights: The best epoch's `state_dict`, or None before there is one.
        epoch: The number of that epoch, counted from 1.
        value: Its value of the metric.
    """

    def __init__(
        self,
        path: File | None = None,
        metric: str = "validation_loss",
        mode: Mode = None,
        restore: bool = False,
    ) -> None:
        self.path, self.metric, self.mode, self.restore = path, metric, mode, restore
        self.weights: dict[str, impl.Tensor] | None = None
        self.epoch: int | None = None
        self.value = math.nan

    def on_fit_start(self, trainer: Trainer) -> None:
        """Check the metric and the path. In a resumed fit, read back the best model so far."""
        trainer.monitor._require(self.metric, self.mode)
        if self.path is None and trainer.checkpoints:
            self.path = trainer.checkpoints / "best.safetensors"
        if self.path and not Path(self.path).parent.is_dir():
            raise FileNotFoundError(f"KeepBest: the folder of {self.path} does not exist")
        if trainer.resumed and self.path and Path(self.path).exists():
            epoch = impl.model_info(self.path)["epochs"]
            if epoch and epoch <= trainer.epoch:  # Otherwise that epoch will be run again.
                weights = weights_for(trainer.model, impl.load(self.path))
                self._keep(weights, trainer.monitor.epochs[epoch - 1])

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Keep and save the model if this epoch is the best so far."""
        _warn_of_nan(self, trainer)
        if self.weights and shapes_of(self.weights) != shapes_of(trainer.model.state_dict()):
            self.weights, self.epoch, self.value = (
                None,
                None,
                math.nan,
            )  # Layers have been replaced.
        latest = trainer.monitor.epochs[-1]
        if best_row([{self.metric: self.value}, latest], self.metric, self.mode) is latest:
            self._keep(copy.deepcopy(trainer.model.state_dict()), latest)
            if self.path:
                trainer.save(self.path, description=f"best {self.metric}: {self.value:g}")

    def on_fit_end(self, trainer: Trainer) -> None:
        """Load the best weights into the model, if `restore` was asked for."""
        if self.restore and self.weights:
            trainer.model.load_state_dict(self.weights)

    def _keep(self, weights: dict[str, impl.Tensor], row: dict[str, float]) -> None:
        self.weights, self.epoch = weights, int(row["epoch"])
        self.value = row.get(self.metric, math.nan)


def _warn_of_nan(callback: EarlyStopping | KeepBest, trainer: Trainer) -> None:
    """Warn once if the latest epoch has no value of the metric that the callback watches."""
    if math.isnan(trainer.monitor.epochs[-1].get(callback.metric, math.nan)):
        trainer.monitor._warn_once(
            f"{type(callback).__name__} watches {callback.metric}, which is NaN or could not be "
            "measured. Such an epoch never counts as an improvement."
        )
