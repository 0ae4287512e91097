"""`Trainer`: a model and data in, a trained model out, on any number of workers."""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import impl
from impl import nn, optim
from impl.arguments import check_int
from impl.data.columns import has_dask
from impl.data.partitioning import Partition, resolve_partition
from impl.distributed import Compute, Link
from impl.distributed.spawning import check_compute, check_connection
from impl.errors import format_ranks
from impl.launcher.job import DEFAULT_TIMEOUT_S
from impl.launcher.job_monitor import GRACE_S
from impl.optim.lr_scheduler import LRScheduler
from impl.parallel.arguments import float_type, model_device, norm_limit, require_trainable
from impl.parallel.base import ParallelConfig, count_replicas, takes_any_samples
from impl.parallel.objective import Objective
from impl.parallel.registry import resolve_strategy
from impl.serialization.container import File
from impl.torch_objects import is_torch, unwrapped
from impl.train.callbacks import Callback
from impl.train.config import LoopConfig
from impl.train.driver import RETRIES
from impl.train.elastic import ElasticWorkers, WorkerCount
from impl.train.executor import Executor
from impl.train.fit import Fit, evaluate
from impl.train.inputs import Inputs, Label, Reading
from impl.train.loop import watched_figure
from impl.train.monitor.monitor import Monitor
from impl.train.prediction import predict
from impl.train.sources.windows import WINDOW_MB
from impl.train.state import TrainState
from impl.train.user_objects import UserObjects
from impl.train.worker import RankSpec

if TYPE_CHECKING:
    import torch


class Trainer:
    """Trains a model on any number of workers, with no rank logic in your code.

    Unless the strategy sends less or waits less, each step is the one that a single process would
    take on the full batch. After `fit`, your own model, optimiser and schedule hold the trained
    state. Use the trainer in a `with` block, or call `close`, to end its workers.

    The model may be torch's. The optimiser, the schedule, the loss and the metrics are then torch's
    too. The data may be of either framework.

    Args:
        model: The model, on one device.
        optimizer: An optimiser of the model's parameters.
        loss_fn: `loss_fn(output, targets)` returns a batch's mean loss, or `(sum, denominator)`.
        workers: The number of ranks. "auto" takes 75% of the cores, all GPUs, or all of a cluster.
        scheduler: Where the ranks run: "processes" (the default), "threads", or a Dask cluster's
            client, address or scheduler file. A learning-rate schedule is taken as `schedule`.
        metrics: "accuracy" or functions like `loss_fn`, in a list or by name in a dict. The
            default is accuracy, unless the targets are reals.
        strategy: How the ranks divide a step: a name such as "sharded", or an instance such as
            `TopK(0.01)`.
        max_grad_norm: The L2 norm to which the gradient of the full model is clipped.
        schedule: A learning-rate schedule, which is stepped after every step. `ReduceLROnPlateau`
            is stepped after each epoch, on the validation loss or else the training loss. With
            `mode="max"`, it gets the accuracy or the only metric instead.
        monitor: The `Monitor` that keeps and shows the figures. The default shows nothing.
        checkpoints: A folder for checkpoints. Running the same program again resumes from it.
        checkpoint_every: The steps between checkpoints, besides the one after each epoch.
        shards: Cuts each batch into this many fixed parts, which gives the same bits on any number
            of workers.
        partition: Gives each rank its own training samples: "iid", "dirichlet", "by_label", or an
            instance such as `Dirichlet(0.1)`. The result then depends on the number of workers.
        seed: Decides each epoch's order and every random draw in a step. By default it is drawn
            from the default generator of the model's framework.
        retries: How often in a row a lost worker is survived with no progress in between.
        compile: Whether steps are recorded and replayed, which is faster and gives the same bits.
            It has no effect on a model of torch's.
        threads: The compute threads of each rank.
        transport: What carries the ranks' messages: "auto", "shm", "tcp", "dask" or "nccl". With
            "simulated", up to 1,024 ranks take turns on one worker, and all times are virtual.
        link: A slow network to emulate or to simulate.
        compute: Makes some ranks slow, or gives simulated ones a time for each step.
        timeout: The seconds that a rank waits for a peer before the job fails.

    Attributes:
        monitor: The monitor, which `fit` also returns.
        first_epoch: The number of epochs that were finished before the latest fit.
        resumed: Whether the latest fit began further on, from a checkpoint.
        checkpoints: The folder of the latest fit's checkpoints, or None.

    Examples:
        >>> from impl.train import Trainer
        >>> x = impl.randn(200, 4)
        >>> y = (x.sum(1) > 0).long()
        >>> model = nn.Linear(4, 2)
        >>> optimizer = impl.optim.SGD(model.parameters(), lr=0.5)
        >>> with Trainer(model, optimizer, nn.CrossEntropyLoss(), 2, "threads") as trainer:
        ...     monitor = trainer.fit((x, y), epochs=5, batch_size=20)
        ...     scores = trainer.evaluate((x, y))
        >>> trainer.steps, scores["accuracy"] > 0.9
        (50, True)
    """

    def __init__(
        self,
        model: "nn.Module | torch.nn.Module",
        optimizer: "optim.Optimizer | torch.optim.Optimizer",
        loss_fn: Callable[[Any, Any], Any],
        workers: WorkerCount = "auto",
        scheduler: Any = None,
        metrics: Any = None,
        *,
        strategy: str | ParallelConfig = "ddp",
        max_grad_norm: float | None = None,
        schedule: "LRScheduler | torch.optim.lr_scheduler.LRScheduler | None" = None,
        monitor: Monitor | None = None,
        checkpoints: File | None = None,
        checkpoint_every: int | None = None,
        shards: int | None = None,
        partition: str | Partition | None = None,
        seed: int | None = None,
        retries: int = RETRIES,
        compile: bool = True,
        threads: int = 1,
        transport: str = "auto",
        link: Link | None = None,
        compute: Compute | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        is_schedule = isinstance(scheduler, LRScheduler) or is_torch(scheduler, "LRScheduler")
        if is_schedule and schedule is None:  # This is torch's meaning.
            scheduler, schedule = None, scheduler
        config = resolve_strategy(strategy, shards)
        seed = None if seed is None else check_int("seed", seed, 0)
        self._state = state = _first_state(model, optimizer, schedule, seed, config)
        require_trainable(state.model, state.optimizer, state.schedule, loss_fn)
        if not isinstance(monitor, Monitor | None):
            raise TypeError(f"monitor must be a Monitor, not {monitor!r}")
        if not isinstance(compile, bool):
            raise TypeError(f"compile must be True or False, not {compile!r}")
        if checkpoint_every is not None:
            checkpoint_every = check_int("checkpoint_every", checkpoint_every)
        self._partition, self._has_shards = resolve_partition(partition), shards is not None
        if self._partition and self._has_shards:
            raise ValueError("a partition depends on the number of workers, so give no shards")
        if self._partition and takes_any_samples(config):
            raise ValueError("this strategy gives any worker any samples, so give no partition")
        self.monitor, self.first_epoch, self.resumed = monitor or Monitor(), 0, False
        self._folder = None if checkpoints is None else Path(checkpoints).absolute()
        self.checkpoints = self._folder
        self._checkpoint_every, self._retries = checkpoint_every, check_int("retries", retries, 0)
        spec = RankSpec(
            state,
            Objective(loss_fn),
            config,
            norm_limit(max_grad_norm),
            compile,
            check_int("threads", threads),
            model_device(state.model),
            transport,
            link,
            keeps_checkpoints=checkpoints is not None,
            compute=compute,
        )
        check_compute(compute, transport, workers if isinstance(workers, int) else math.inf)
        if transport == "simulated" and spec.device.type != "cpu":
            raise ValueError("simulated ranks run on the CPU. Give compute the GPU's step_ms.")
        self._objects = UserObjects(spec, metrics)
        self._executor = Executor(scheduler or "processes", timeout)
        check_connection(transport, timeout, self._executor.client, link)
        self._workers = ElasticWorkers(self._executor, spec, workers, shards)
        floats = functools.partial(float_type, state.model)
        self._inputs = Inputs(self._executor.feeder, floats, is_torch(model, "Module"))
        self._fit: Fit | None = None
        self._busy, self._is_closed = threading.RLock(), False

    @property
    def model(self) -> Any:
        """The model that was given. Between fits and in a callback, it is up to date."""
        return unwrapped(self._state.model)

    @property
    def optimizer(self) -> Any:
        """The optimiser that was given. Between fits and in a callback, it is up to date."""
        return unwrapped(self._state.optimizer)

    @property
    def loss_fn(self) -> Callable[[Any, Any], Any]:
        """The loss function. It may be replaced, by a callback too."""
        return self._objects.scoring.loss_fn

    @loss_fn.setter
    def loss_fn(self, loss_fn: Callable[[Any, Any], Any]) -> None:
        self._objects.scoring.loss_fn = loss_fn

    @property
    def workers(self) -> int:
        """The number of ranks that the next step runs on."""
        return self._workers.size

    @property
    def epoch(self) -> int:
        """The number of epochs that are finished, over all fits."""
        return self._state.epoch

    @property
    def steps(self) -> int:
        """The number of optimiser steps that are finished, over all fits."""
        return self._state.steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def fit(
        self,
        data: Any,
        epochs: int,
        batch_size: int,
        validation: Any = None,
        shuffle: bool = True,
        *,
        callbacks: Sequence[Callback] = (),
        drop_last: bool = False,
        label: Label = None,
        window_mb: float = WINDOW_MB,
        prefer_local: bool = True,
    ) -> Monitor:
        """Train for `epochs` more epochs, and return the monitor with their figures.

        If this raises, the model and the optimiser are as they were at the last pause: an epoch's
        end, a checkpoint or a callback.

        Args:
            data: A tuple `(*inputs, targets)` of tensors, arrays or DataFrames, which may be
                Dask's. Or one DataFrame with `label`, a `Dataset` or an `IterableDataset`.
            epochs: The number of further passes over the data.
            batch_size: The global batch, which the ranks divide among them.
            validation: Data that is scored after each epoch.
            shuffle: Whether each epoch takes the samples in a new random order.
            callbacks: `Callback`s, which run in this process while the ranks wait.
            drop_last: Whether an epoch's last batch is left out if it is short.
            label: The column of a DataFrame that has the targets, or a list of such columns.
            window_mb: How much of a Dask collection a rank shuffles together. It holds two windows.
            prefer_local: Whether ranks take the persisted partitions on their own workers. If
                False, the order of the samples does not depend on where those lie.
        """
        epochs, batch_size = check_int("epochs", epochs, 0), check_int("batch_size", batch_size)
        reading = Reading(label, window_mb, prefer_local)
        with self._in_use(), ExitStack() as cleanup:
            if self._fit:
                raise RuntimeError("a callback cannot start another fit")
            self._workers.adapt_to(batch_size)
            replicas = count_replicas(self._objects.spec.strategy, self.workers)
            train, doubts = self._inputs.for_training(
                data, reading, self._partition, replicas, cleanup
            )
            scored = (
                None
                if validation is None
                else self._inputs.for_scoring("validation", validation, reading, cleanup)
            )
            if drop_last and (train.count or batch_size) < batch_size:
                raise ValueError(
                    f"drop_last would leave no batch of {batch_size} from {train.count} samples"
                )
            if self._has_shards and has_dask(data):
                raise ValueError(
                    "a rank has only its own part of a Dask collection, so give no shards"
                )
            if takes_any_samples(self._objects.spec.strategy) and has_dask(data):
                raise ValueError(
                    "this strategy gives any worker any samples, so it needs all in memory"
                )
            if plateau := self._state.plateau:  # This raises now, and not after the first epoch.
                objective = self._objects.rank_spec(train).objective
                watched_figure(plateau.mode, objective.names(training=scored is None))
            for doubt in doubts if shuffle else ():
                self.monitor._warn(doubt)
            self.first_epoch = self.epoch
            config = LoopConfig(
                self.epoch + epochs,
                batch_size,
                evaluation_batch=batch_size,
                shuffle=bool(shuffle),
                drop_last=drop_last,
                sample_every=self.monitor.interval,
            )
            # Each fit has its own checkpoints, so a program that is run again passes through the
            # same states between its fits. A fit that raised is continued by the next.
            if self._folder and self.steps and not self._objects.changes:
                self.checkpoints = self._folder / f"from-step-{self.steps}"
            self._fit = fit = Fit(
                self._objects,
                self._workers,
                self.monitor,
                (train, scored),
                config,
                [*callbacks],
                self,
                self.checkpoints,
                self._checkpoint_every,
                cleanup,
            )
            cleanup.callback(self._end_fit)
            self.resumed = fit.resumed is not None
            fit.train(self._retries)
        return self.monitor

    def evaluate(
        self, data: Any, batch_size: int = 256, *, label: Label = None
    ) -> dict[str, float]:
        """Score each sample once in evaluation mode, and return the mean "loss" and metrics.

        Args:
            data: The samples, in any form that `fit` takes.
            batch_size: The number of samples that a rank scores at once.
            label: The column of a DataFrame that has the targets, as in `fit`.
        """
        size = check_int("batch_size", batch_size)
        with self._in_use(), ExitStack() as cleanup:
            samples = self._inputs.for_scoring("data", data, Reading(label), cleanup)
            objects, workers, monitor = self._objects, self._workers, self.monitor
            return evaluate(
                objects, workers, monitor, samples, size, self._retries, bool(self._fit)
            )

    def predict(self, data: Any, batch_size: int = 256) -> Any:
        """Return the model's outputs in evaluation mode, of the kind that `data` is.

        Tensors give a tensor of their own framework, data sets one of the model's, and arrays an
        array. A DataFrame gives one with the same index, and the columns `output_0`, `output_1` and
        so on. All of these are computed in this process. A Dask array or DataFrame gives a lazy
        one, for the model as it is now.

        Args:
            data: The model's input, a tuple of its inputs, or a data set whose targets are ignored.
                Of a DataFrame, only the columns that the last fit had as inputs are used.
            batch_size: The number of samples that the model gets at once.
        """
        size = check_int("batch_size", batch_size)
        with self._alone():
            return predict(self._state.model, self._inputs.features_of(data), size)

    def resize(self, workers: WorkerCount) -> None:
        """Change the number of workers, keeping the optimiser's state and the position in the data.

        From a callback, this counts from the next step. From another thread, it takes up to the
        monitor's `interval` steps.
        """
        fit, earlier = self._fit, self.workers
        self._workers.request(workers, fit.config.batch_size if fit else None)
        if fit and self.workers != earlier:
            fit.end_attempt()

    def stop(self) -> None:
        """End the running fit, as soon as `resize` would act. The next goes on from that step."""
        if fit := self._fit:
            fit.stop()

    def save(self, path: File, description: str = "", version: str = "") -> None:
        """Save the model as `impl.save_model` does, with the epochs and the last training loss."""
        history = self._state.history
        impl.save_model(
            self._state.model,
            path,
            description=description,
            version=version,
            epochs=self.epoch,
            final_loss=history[-1].train.means["loss"] if history else None,
        )

    def close(self, timeout: float = 30) -> None:
        """Stop any fit, wait up to `timeout` seconds for it, and end or give back the workers.

        A callback that is still running by then gets another 20 seconds.
        """
        self._is_closed = True
        self.stop()
        if not self._busy.acquire(timeout=max(0, timeout - GRACE_S)):
            supervisor = self._workers.supervisor
            supervisor.cancellation = "The trainer was closed."
            is_free = self._busy.acquire(timeout=10 * GRACE_S)  # A callback may be what is stuck.
            if supervisor.stuck or not is_free:
                who = format_ranks(supervisor.stuck) if supervisor.stuck else "a callback"
                warnings.warn(f"close: {who} did not stop within {timeout:g} s", stacklevel=2)
            if not is_free:
                self._executor.close()
                return
        try:
            if not self._fit:  # Otherwise this is a callback, and `_end_fit` will close it.
                self._executor.close()
        finally:
            self._busy.release()

    def _end_fit(self) -> None:
        self._fit = None
        if self._is_closed:
            self._executor.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Have the trainer and its workers to this thread during the block."""
        if self._is_closed and not self._fit:
            raise RuntimeError("the trainer is closed. Make a new one.")
        with self._alone():
            if not self._fit:
                self._workers.end_fallback()
            yield

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other threads from using the trainer during the block."""
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("the trainer is in use by another thread")
        try:
            yield
        finally:
            self._busy.release()


def _first_state(
    model: Any, optimizer: Any, schedule: Any, seed: int | None, strategy: ParallelConfig
) -> TrainState:
    """Return the state of the user's objects, with torch's behind facades. None draws a seed."""
    if is_torch(model, "Module"):
        from impl.interop.facades import require_strategy, torch_state

        require_strategy(strategy)
        return torch_state(model, optimizer, schedule, seed)
    seed = int(impl.randint(2**62, ())) if seed is None else seed
    return TrainState(model, optimizer, schedule, seed)
