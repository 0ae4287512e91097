"""A rank of the PyTorch reference."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from harness.building import build_model, build_schedule, steps_per_epoch
from harness.experiment.settings import Settings
from harness.ranks.store import gloo_over
from harness.ranks.torch_probes import WithoutDropout, runs_in_float64, to_float64
from harness.ranks.trainee import Epoch, Trainee
from impl.backend import Array
from impl.data.labelled import LabelledData
from impl.data.order import epoch_order
from impl.distributed.launcher.job import Job
from reference_torch import models
from reference_torch.loop import Replica, Samples, fused_optimizer


@contextmanager
def join(job: Job, settings: Settings, data: LabelledData) -> Iterator[Trainee]:
    with ExitStack() as restore:  # the worker may be borrowed
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.set_num_threads(settings.threads)
        restore.enter_context(gloo_over(job))
        reference = Reference(job, settings, data)
        try:
            yield reference
        finally:
            reference.replica.close()


class Reference(Trainee):
    framework = torch
    _without_dropout = WithoutDropout

    def __init__(self, job: Job, settings: Settings, data: LabelledData) -> None:
        self.transport = "gloo" if settings.workers > 1 else "none"
        self.model = build_model(torch, models, settings, data)
        self._train = Samples(*self._samples(data, data.train, settings.train_samples))
        self._test = Samples(*self._samples(data, data.test))
        if models.to_channels_last(self.model, self._train.inputs[:2]):
            self._train, self._test = self._train.channels_last(), self._test.channels_last()
        self._inputs, optimizer = self._train.inputs, settings.optimizer
        self.optimizer = fused_optimizer(self.model, optimizer.class_name, **optimizer.options())
        self._adopt_schedule(build_schedule(torch, self.optimizer, settings))
        self.replica = Replica(
            self.model,
            self.optimizer,
            self.schedule,
            settings.torch_compile,
            settings.max_grad_norm,
        )
        self._job, self._settings = job, settings

    def compilation(self) -> tuple[bool, str | None]:
        late = self.replica.compilations() - self._compilations
        remark = f"it had to be compiled {late} more times, inside the clock" if late else None
        return self._settings.torch_compile, remark

    def get_ready(self) -> list[Epoch]:
        self.restore(self._job.ask(None))
        self.warm_up()
        return []

    def warm_up(self) -> None:
        self._payload_per_step = self.replica.payload_bytes_per_step(self._train)
        self.replica.warm_up(self._train, self._settings.batch_size)
        self._compilations = self.replica.compilations()
        masks = np.random.SeedSequence(self._settings.seed, spawn_key=(self.replica.rank,))
        torch.manual_seed(int(masks.generate_state(1)[0]))  # each rank drops out its own units

    def epochs(self) -> Iterator[Epoch]:
        settings, samples = self._settings, len(self._train.labels)
        payload, started = self._payload_per_step * steps_per_epoch(settings), time.perf_counter()
        for result in self.replica.fit(
            self._train,
            self._test,
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            order=lambda epoch: torch.from_numpy(epoch_order(samples, settings.seed, epoch)),
        ):
            yield Epoch(*result, time.perf_counter() - started - result.seconds, payload)
            started = time.perf_counter()

    def widen(self) -> None:
        if runs_in_float64(self.model, self._train.inputs[:2]):
            self.replica.close()
            to_float64(self.model)
            self.replica = Replica(
                self.model, self.optimizer, self.schedule, False, self._settings.max_grad_norm
            )

    def step(self, batch: Array) -> float:
        with WithoutDropout() as dropout:
            loss_sum = self.replica.step(self._train, torch.tensor(batch))
        self.met_dropout |= dropout.met
        return self.replica.total(loss_sum) / len(batch)
