"""A rank of the PyTorch reference, behind the harness's adapter."""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Any optimiser imports it. Here that is faster, since collections are paused.
import torch.distributed as dist

import impl
from harness.experiment.building import build_loop_config, build_model, build_schedule, build_task
from harness.experiment.choices.schedules import Plateau
from harness.experiment.choices.strategies import Counterpart
from harness.experiment.counterparts import SPLITTING
from harness.experiment.settings import Settings
from harness.ranks.adapter import (
    Array,
    Arrays,
    FrameworkAdapter,
    Measured,
    State,
    copied_arrays,
    digest,
    to_array,
)
from harness.ranks.backends import ByteMeter, connected
from harness.ranks.gpus import Gpu, GpuStatus
from harness.ranks.torch_probes import (
    WithoutDropout,
    in_float64,
    kink_margin,
    runs_in_float64,
    to_float64,
)
from harness.tasks.augmentation import Augmenter
from harness.tasks.data import TaskData
from impl.data.order import local_slice
from impl.data.samples import Tensors
from impl.distributed.world import World
from impl.launcher.job import Job
from impl.train.loop import Epoch, first_steps, step_plateau
from impl.train.modes import evaluating
from impl.train.sources.base import BatchSource, Place, Steps
from impl.train.state import EpochResult, Evaluation, TrainState
from impl.train.stats import Stats
from reference_torch import devices, models, strategies
from reference_torch.loop import OwnRows, Replica, Samples, Total
from reference_torch.losses import Measure, weighs_unevenly, with_denominator
from reference_torch.strategies.ddp import DDP

# A strategy's `gathered` or `own`, which goes between a rank's tensors and the full model's.
_Regrouping = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


def gpu_status(job: Job) -> GpuStatus:
    """Describe the GPU that this rank would train on, or say why torch cannot use one."""
    if obstacle := devices.gpu_obstacle():
        return GpuStatus(obstacle)
    gpu = _gpu(devices.select("cuda", job.local_rank))
    return GpuStatus(gpu=gpu, library=f"torch's CUDA {torch.version.cuda}")


@contextmanager
def join(job: Job, settings: Settings, data: TaskData) -> Iterator[FrameworkAdapter]:
    """Join torch's process group for the block, and build the run's model in it."""
    device = devices.select(settings.device, job.local_rank)
    gpus = [] if device == devices.CPU else [device]
    with ExitStack() as restore:  # A borrowed worker must be left as it was.
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        restore.enter_context(devices.tuned())
        torch.set_num_threads(settings.threads)
        backend = restore.enter_context(connected(job, settings, device))
        reference = Reference(job, settings, data, device, backend)
        restore.callback(reference.strategy.close)
        yield reference


class Reference(FrameworkAdapter):
    """A rank of torch, under DDP or another of its strategies, tuned as an expert would tune it.

    It may hold only a part of the model, but takes and returns full tensors. `backend` is our
    connection, if torch runs over that.
    """

    framework = torch
    _without_dropout = WithoutDropout

    def __init__(
        self,
        job: Job,
        settings: Settings,
        data: TaskData,
        device: torch.device,
        backend: World | None,
    ) -> None:
        self._job, self._settings, self._backend = job, settings, backend
        self.device, self.task = device, build_task(settings, data)
        self.model = build_model(torch, models, settings, data).to(device)
        self._measures = {"loss": self.task.loss(torch), **self.task.metrics(torch)}
        for measure in self._measures.values():
            if isinstance(measure, torch.nn.Module):
                measure.to(device)
        self._epoch = 0  # Counted from 0. It decides how the images are augmented.
        self._train = Samples(*self._samples(data.train, settings.train_samples))
        self._scored = {name: Samples(*self._samples(x)) for name, x in data.scored.items()}
        if settings.augment:
            self._augmenter = Augmenter(data, settings.augment, settings.seed)
            self._train = replace(self._train, augmented=self._augmented)
        self._is_channels_last = models.to_channels_last(self.model, self._train.inputs[:2])
        if self._is_channels_last:
            self._train = self._train.channels_last()
            self._scored = {name: x.channels_last() for name, x in self._scored.items()}
        self._window: tuple[object, Samples] = None, self._train  # the latest, and its conversion
        self._inputs, choice = self._train.inputs, settings.optimizer
        self._loss = self._training_loss()
        self.strategy = self._new_strategy()
        self.model = self.strategy.model
        groups = choice.groups(self.strategy.parameters.values())
        self.optimizer = self.strategy.optimizer(choice.class_name, groups, **choice.arguments())
        self._set_schedule(build_schedule(torch, self.optimizer, settings))
        self.replica = self._new_replica(compile=settings.torch_compile)
        self._payload_per_step: int | None = None  # It is counted only where our ledger is not.
        self._local_gradients: Arrays = {}

    def transport(self) -> str:
        """Name our transport if torch runs over that, or else torch's backend, such as gloo."""
        if self._backend:
            return self._backend.backend
        return str(dist.get_backend()) if dist.is_initialized() else "none"

    def measured(self) -> Measured:
        """Say which bytes were counted. Torch's calls overlap its compute, so none is waiting."""
        is_counted = self._backend is not None
        has_payload = is_counted or self._payload_per_step is not None
        return Measured(has_payload, sent=is_counted, waiting=False)

    def algorithms(self) -> dict[str, int] | None:
        """Return the payload that each all-reduce algorithm of our backend has been given."""
        return dict(self._backend.ledger.algorithms) if self._backend else None

    def gpu(self) -> Gpu:
        """Describe the GPU that this rank is on."""
        return _gpu(self.device)

    def compilation(self) -> tuple[bool, str | None]:
        """Say whether `torch.compile` was used, and remark on any compilation inside the clock."""
        late = self.replica.compilations() - self._compilations
        remark = f"it had to be compiled {late} more times, inside the clock" if late else None
        return self._settings.torch_compile, remark

    def get_ready(self) -> tuple[list[EpochResult], list[Evaluation]]:
        """Load the initial weights and warm up. Torch never resumes, so it has no figures yet."""
        self.restore(self._job.ask(None))
        self.warm_up()
        return [], []

    def warm_up(self) -> None:
        """Count a step's payload, run steps outside the clock, and seed this rank's dropout."""
        if not self._backend:
            inputs, labels = self._train.inputs[:2], self._train.labels[:2]
            self._payload_per_step = self.strategy.payload_bytes(inputs, labels)
        self.replica.warm_up(self._train, self._settings.batch_size)
        self._compilations = self.replica.compilations()
        masks = np.random.SeedSequence(self._settings.seed, spawn_key=(self.strategy.stream,))
        torch.manual_seed(int(masks.generate_state(1)[0]))

    def train(self) -> Iterator[EpochResult | Evaluation]:
        """Train on the same batches as ours, and evaluate after the same steps."""
        settings, config = self._settings, build_loop_config(self._settings, self.task)
        # The sources of data in memory only give the order, so they are made of its labels alone.
        labels = {"train": self._train, **self._scored}.items()
        resident = {name: Tensors(impl.from_numpy(to_array(x.labels))) for name, x in labels}
        scored = self._sources(settings, resident, self._place)
        train = scored.pop("train")
        state = TrainState(self.model, self.optimizer, self.schedule, settings.seed)
        first_steps(train, state, config)  # Ours too has its first window before the clock starts.
        for state.epoch in range(config.epochs):
            self._epoch, state.stats = state.epoch, Stats()
            epoch = Epoch(train.epoch(state, config))
            while not epoch.is_over:
                self._take_steps(epoch.interval(state.steps, [config.evaluate_every]), state)
                scores = {}
                if config.is_evaluation_due(state.steps, state.epoch + 1, epoch.is_over):
                    scores = {name: self._evaluate(name, x) for name, x in scored.items()}
                    yield Evaluation(state.steps, state.epoch + 1, state.stats, scores)
                result = EpochResult(state.epoch + 1, state.stats, None, settings.workers, None)
                step_plateau(state, scored, scores, result if epoch.is_over else None)
            yield result

    def to_float64(self) -> None:
        """Compute in float64 from now on, if the model and the loss can."""
        inputs, labels = self._train.inputs[:2], self._train.labels[:2]
        if runs_in_float64(self.model, self._loss, inputs, labels):
            self.replica.close()
            to_float64(self.model)
            self._loss = in_float64(self._loss)
            self.replica = self._new_replica(compile=False)

    def step(self, batch: Array) -> float:
        """Take one step without dropout, and return the global batch's loss."""
        noting = self._noting_local_gradients()
        with models.fixed_buffers(self.model), WithoutDropout() as dropout, noting:
            sums = self.replica.steps(self._train, [torch.tensor(batch, device=self.device)])
        self.met_dropout |= dropout.met
        total, denominator = map(self.replica.total, sums)
        return total / denominator if denominator else math.nan

    def kink_margin(self, batch: Array) -> float:
        """Return how close any rank comes to a kink, on its slice of the batch."""
        rows, margin = np.unique(batch[local_slice(len(batch), *self._place[:2])]), math.inf
        if len(rows):
            inputs, _ = self._train.take(torch.tensor(rows, device=self.device))
            margin = kink_margin(self.model, inputs)
        return self.replica.total(margin, dist.ReduceOp.MIN)

    def local_gradients(self) -> Arrays:
        """Return the gradients that this rank gave to the fp16 hook in the last step."""
        return self._local_gradients

    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each of the `weights`, as this rank's replica has them."""
        return {name: digest(array) for name, array in self.weights().items()}

    def weights(self) -> Arrays:
        """Return a copy of the full model that is scored."""
        with self.strategy.agreed():
            return copied_arrays(self.strategy.gathered(self.model.state_dict()))

    def gradients(self) -> Arrays:
        """Return the full gradients of the last step, gathered from the replica's ranks."""
        return _through(self.strategy.gathered, super().gradients())

    def state(self) -> State:
        """Return a copy of the full state, gathered from the replica's ranks."""
        local = super().state()
        # A rank without parameters knows of no kind of optimiser state.
        kinds = self.strategy.gathered(dict.fromkeys(local.optimizer, torch.empty(0)))
        moments = {kind: local.optimizer.get(kind, {}) for kind in sorted(kinds)}
        local = replace(local, optimizer=moments, phase=self.strategy.phase)
        return _state_through(self.strategy.gathered, local)

    def restore(self, state: State) -> None:
        """Load this rank's part of a full state."""
        super().restore(_state_through(self.strategy.own, state))
        self.strategy.phase = state.phase

    def rewind(self, state: State, batch: Array) -> None:
        """Load a state. Torch's steps are checked eagerly, so they need no warm-up."""
        self.restore(state)

    def update(self, gradients: Arrays) -> None:
        """Take one optimiser step on this rank's part of the given gradients."""
        super().update(_through(self.strategy.own, gradients))

    def _apply_gradients(self) -> None:
        self.strategy.update(self.optimizer)

    def _trained(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.strategy.parameters.items()}
        return {names[x]: x for group in self.optimizer.param_groups for x in group["params"]}

    def _output(self, inputs: Any) -> Any:
        with self.strategy.agreed():
            return self.strategy.predict(inputs)

    @property
    def _place(self) -> Place:
        """Where this rank reads its batch sources."""
        return Place(self.strategy.replica, self.strategy.replicas, job=self._job)

    @contextmanager
    def _noting_local_gradients(self) -> Iterator[None]:
        """Under fp16, keep copies of the gradients that this rank computes in the block."""

        def note(name: str, gradient: torch.Tensor) -> None:
            self._local_gradients[name] = to_array(gradient).copy()

        self._local_gradients, is_rounded = {}, self._settings.strategy.name == "fp16"
        with ExitStack() as hooks:
            for name, parameter in self._trained().items():
                if is_rounded and parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(functools.partial(note, name)))
            yield

    def _take_steps(self, interval: Iterator[Steps], state: TrainState) -> None:
        """Train on an interval's steps, and add their loss, time and bytes to `state`."""
        meter, before = ByteMeter() if self._backend else None, state.steps
        loss, seconds = self.replica.timed_steps(self._runs(interval, state), meter)
        payload, sent = (state.steps - before) * (self._payload_per_step or 0), 0
        if meter:
            payload = int(self.replica.total(meter.payload_bytes, dist.ReduceOp.MAX))
            sent = int(self.replica.total(meter.sent_bytes))
        stats = _stats(0, {"loss": loss}, seconds)
        state.stats += replace(stats, payload_bytes=payload, sent_bytes=sent)

    def _augmented(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._augmenter.images(to_array(rows), self._epoch))

    def _runs(self, interval: Iterator[Steps], state: TrainState) -> Iterator[tuple[Samples, Any]]:
        """Yield the samples and the batches of an interval's steps, and count them in `state`."""
        for steps in interval:
            batches: Any = torch.from_numpy(steps.rows).to(self.device).unbind()
            if steps.own is not None:
                batches = [OwnRows(rows, steps.own, steps.size) for rows in batches]
            yield self._for_torch("train", steps.samples), batches
            state.steps += len(batches)
            state.stats = replace(
                state.stats, samples=state.stats.samples + len(batches) * steps.size
            )

    def _for_torch(self, part: str, samples: Any) -> Samples:
        """Return a source's samples as torch's tensors. Those of a window are converted once."""
        if not self.task.data.on_cluster:
            return self._scored.get(part, self._train)
        if self._window[0] is not samples:
            inputs, labels = (torch.from_numpy(x.numpy()).to(self.device) for x in samples.columns)
            window = Samples(inputs, labels)
            self._window = samples, window.channels_last() if self._is_channels_last else window
        return self._window[1]

    def _evaluate(self, part: str, source: BatchSource) -> Stats:
        """Score one part of the data, and return the figures of all ranks."""
        started, rows = time.perf_counter(), source.scoring_batches(self.task.evaluation_batch)
        batches = ((self._for_torch(part, samples), each) for samples, each in rows)
        with evaluating(*(x for x in self._measures.values() if isinstance(x, torch.nn.Module))):
            totals = self.replica.evaluate(batches, self._measures)
        return _stats(source.count or 0, totals, time.perf_counter() - started)

    def _training_loss(self) -> Measure:
        """Return the task's loss, with its denominator only if the ranks have to exchange that."""
        loss, train, size = self._measures["loss"], self._train, self._settings.batch_size
        with evaluating(self.model), torch.no_grad(), models.fixed_buffers(self.model):
            output = self.model(train.inputs[:size])
            is_uneven = weighs_unevenly(loss, output, train.labels[:size], train.labels)
        return with_denominator(loss) if is_uneven else loss

    def _new_strategy(self) -> DDP:
        """Put the full model under the run's strategy."""
        choice = self._settings.strategy
        options = json.loads(choice.arguments) if isinstance(choice, Counterpart) else {}
        if choice.name in SPLITTING:
            options["timeout"] = self._job.plan.timeout
        return strategies.build(choice.name, self.model, **options)

    def _new_replica(self, *, compile: bool) -> Replica:
        """Wrap the model as it now is for training, with the run's optimiser and schedule."""
        max_grad_norm = self._settings.max_grad_norm
        each_step = None if isinstance(self._settings.lr_schedule, Plateau) else self.schedule
        return Replica(self.strategy, self.optimizer, each_step, compile, max_grad_norm, self._loss)


def _through(function: _Regrouping, arrays: Arrays) -> Arrays:
    """Apply a function of named tensors to named arrays."""
    tensors = function({name: torch.tensor(array) for name, array in arrays.items()})
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def _state_through(function: _Regrouping, state: State) -> State:
    """Apply such a function to the weights, the buffers and each kind of optimiser state."""
    weights, buffers = _through(function, state.weights), _through(function, state.buffers)
    moments = {kind: _through(function, arrays) for kind, arrays in state.optimizer.items()}
    return replace(state, weights=weights, buffers=buffers, optimizer=moments)


def _stats(samples: int, totals: Mapping[str, Total], seconds: float) -> Stats:
    """Put the reference's figures into the form that ours have."""
    sums = {name: total.sum for name, total in totals.items()}
    denominators = {name: total.denominator for name, total in totals.items()}
    return Stats(samples, sums, seconds, denominators=denominators)


def _gpu(device: torch.device) -> Gpu:
    return Gpu(devices.identity(device), torch.cuda.get_device_name(device))
