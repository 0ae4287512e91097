"""A rank of our framework."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import impl
import impl.distributed as dist
from harness.building import build_model, build_schedule
from harness.experiment.settings import AlgorithmFile, Settings
from harness.ranks.trainee import Epoch, State, Trainee
from impl import models, nn
from impl.backend import Array
from impl.data.labelled import LabelledData
from impl.data.samples import Tensors
from impl.distributed.launcher.job import Job
from impl.distributed.world import joined
from impl.nn import dropout
from impl.parallel.shards import data_parallel
from impl.parallel.strategy import Objective, accuracy
from impl.train import loop
from impl.train.state import EpochResult, TrainState
from impl.train.tally import Tally

_EVALUATION_BATCH = 1000
_REHEARSALS = 3  # the first steps set things up


@contextmanager
def join(job: Job, settings: Settings, data: LabelledData) -> Iterator[Trainee]:
    chosen = settings.algorithm
    algorithm = chosen.code.load() if isinstance(chosen, AlgorithmFile) else chosen
    with joined(job, settings.transport, algorithm):
        yield Ours(job, settings, data)


class Ours(Trainee):
    framework = impl
    _without_dropout = staticmethod(dropout.switched_off)

    def __init__(self, job: Job, settings: Settings, data: LabelledData) -> None:
        self._job, self._settings, self.transport = job, settings, dist.get_backend()
        self.model = build_model(impl, models, settings, data)
        optimizer_class = getattr(impl.optim, settings.optimizer.class_name)
        self.optimizer = optimizer_class(self.model.parameters(), **settings.optimizer.options())
        self._adopt_schedule(build_schedule(impl, self.optimizer, settings))
        # The reference scores no training batch either.
        objective = Objective(nn.CrossEntropyLoss(), {"accuracy": accuracy}, False)
        self._strategy = data_parallel(
            self.model, self.optimizer, objective, settings.shards, compile=settings.compile
        )
        self._rehearsed: set[int] = set()  # batch sizes
        self._state = TrainState(self.model, self.optimizer, self.schedule, settings.seed)
        self._inputs, labels = self._samples(data, data.train, settings.train_samples)
        self._train = Tensors(self._inputs, labels)
        self._test = Tensors(*self._samples(data, data.test))

    def warm_up(self) -> None:
        loop.warm_up(self._strategy, self._state, self._train, self._settings.batch_size)

    def resume(self, checkpoint: Mapping[str, Any]) -> list[Epoch]:
        self._state.load_state_dict(checkpoint)
        return list(map(_epoch, self._state.history))

    def epochs(self) -> Iterator[Epoch]:
        """At each pause, all ranks wait while the driver writes the checkpoint."""
        settings, state = self._settings, self._state
        pauses = [settings.checkpoint_every] if settings.checkpoint_every else []
        course = loop.Course(settings.epochs, settings.batch_size, _EVALUATION_BATCH, pauses=pauses)
        for _ in loop.fit(self._strategy, state, self._train, self._test, course):
            self._job.ask(None if self._job.rank else state.state_dict())
            if not state.step:
                yield _epoch(state.history[-1])

    def step(self, batch: Array) -> float:
        with self._without_dropout():
            (mine,) = loop.step(self._strategy, self._state, self._train, batch)
        loss_sum = impl.tensor(mine, dtype=impl.float64)
        dist.all_reduce(loss_sum)
        return loss_sum.item() / len(batch)

    def compilation(self) -> tuple[bool, str | None]:
        step = self._strategy.compiled
        return (step.replays > 0 and not step.reason, step.reason) if step else (False, None)

    def rehearse(self, state: State, batch: Array) -> None:
        if self._strategy.compiled and len(batch) not in self._rehearsed:
            self._rehearsed.add(len(batch))
            for _ in range(_REHEARSALS):
                self.restore(state)
                self.predict(batch[:2])  # which sets the modes, as before the step itself
                self.step(batch)


def _epoch(result: EpochResult) -> Epoch:
    train, test = result.train, result.validation or Tally()
    return Epoch(
        result.epoch,
        train.means["loss"],
        round(test.sums["accuracy"]),
        test.samples,
        train.seconds,
        test.seconds,
        train.payload_bytes,
        train.sent_bytes,
        train.compute_s,
        train.communication_s,
    )
