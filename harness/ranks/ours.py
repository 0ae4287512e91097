"""A rank of our framework."""

from collections.abc import Iterator
from contextlib import contextmanager

import impl
import impl.distributed as dist
from harness.building import build_model, build_schedule
from harness.experiment.settings import AlgorithmFile, Settings
from harness.ranks.trainee import Epoch, Trainee
from impl import models, nn
from impl.backend import Array
from impl.data.labelled import LabelledData
from impl.distributed.launcher.job import Job
from impl.distributed.world import joined
from impl.nn import dropout
from impl.parallel.ddp import DDPStrategy
from impl.parallel.strategy import Samples, Strategy
from impl.train import loop


@contextmanager
def join(job: Job, settings: Settings, data: LabelledData) -> Iterator[Trainee]:
    chosen = settings.algorithm
    algorithm = chosen.code.load() if isinstance(chosen, AlgorithmFile) else chosen
    with joined(job, settings.transport, algorithm):
        yield Ours(settings, data)


class Ours(Trainee):
    framework = impl
    _without_dropout = staticmethod(dropout.switched_off)

    def __init__(self, settings: Settings, data: LabelledData) -> None:
        self.transport = dist.get_backend()
        self.model = build_model(impl, models, settings, data)
        optimizer_class = getattr(impl.optim, settings.optimizer.class_name)
        self.optimizer = optimizer_class(self.model.parameters(), **settings.optimizer.options())
        self._adopt_schedule(build_schedule(impl, self.optimizer, settings))
        self._strategy: Strategy = DDPStrategy(self.model, self.optimizer, nn.CrossEntropyLoss())
        self._state = loop.TrainState(self.model, self.optimizer, self.schedule)
        self._settings = settings
        self._train = Samples(*self._samples(data, data.train, settings.train_samples))
        self._test = Samples(*self._samples(data, data.test))

    def warm_up(self) -> None:
        loop.warm_up(self._strategy, self._state, self._train, self._settings.batch_size)

    def epochs(self) -> Iterator[Epoch]:
        for result in loop.fit(
            self._strategy,
            self._state,
            self._train,
            self._test,
            epochs=self._settings.epochs,
            batch_size=self._settings.batch_size,
            seed=self._settings.seed,
        ):
            traffic = sum(result.traffic.values(), dist.Traffic())
            yield Epoch(
                result.epoch,
                result.train_loss,
                result.test_correct,
                result.test_samples,
                result.seconds,
                result.traffic["all_reduce"].payload_bytes,
                traffic.sent_bytes,
                traffic.seconds,
            )

    def step(self, batch: Array) -> float:
        with self._without_dropout():
            mine = loop.step(self._strategy, self._state, self._train, batch)
        loss_sum = impl.tensor(mine, dtype=impl.float64)
        dist.all_reduce(loss_sum)
        return loss_sum.item() / len(batch)
