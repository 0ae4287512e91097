"""A rank of the PyTorch reference."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from harness.experiment.settings import Settings
from harness.ranks.trainee import Epoch, Trainee
from impl.backend import Array
from impl.data.images import Images
from impl.data.order import epoch_order
from impl.distributed.launcher.job import Job
from reference_torch import models
from reference_torch.group import gloo_group
from reference_torch.loop import Replica, Samples, fused_optimizer

_KINK_WIDTH = 2e-5  # of a layer's typical input: some twenty times float32's error in it


@contextmanager
def join(job: Job, settings: Settings, data: Images) -> Iterator[Trainee]:
    torch.set_num_threads(settings.threads)
    with gloo_group(job.rank, job.world_size, job.scratch_file, job.timeout):
        reference = Reference(settings, data)
        with closing(reference.replica):
            yield reference


@torch.no_grad()
def near_a_kink(model: torch.nn.Module, inputs: Array) -> Array:
    """Which samples give some ReLU an input so near zero that its sign is a matter of rounding."""
    near = torch.zeros(len(inputs), dtype=torch.bool)

    def look(module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        sizes = args[0].flatten(1).abs()
        near.logical_or_((sizes < _KINK_WIDTH * sizes.mean(1, keepdim=True)).any(1))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.ReLU):
                hooks.enter_context(module.register_forward_pre_hook(look))
        model(torch.from_numpy(inputs))
    return near.numpy()


class Reference(Trainee):
    framework = torch

    def __init__(self, settings: Settings, data: Images) -> None:
        self.transport = "gloo" if settings.workers > 1 else "none"
        self.model = models.mlp(data.input_shape, data.num_classes, **settings.model.options())
        optimizer = settings.optimizer
        self.optimizer = fused_optimizer(self.model, optimizer.class_name, **optimizer.options())
        self.replica = Replica(self.model, self.optimizer)
        self._settings = settings
        self._train = Samples(*self._samples(data, data.train, settings.train_samples))
        self._test = Samples(*self._samples(data, data.test))

    def warm_up(self) -> None:
        self._payload_per_step = self.replica.payload_bytes_per_step(self._train)
        self.replica.warm_up(self._train, self._settings.batch_size)

    def epochs(self) -> Iterator[Epoch]:
        settings, samples = self._settings, len(self._train.labels)
        payload = self._payload_per_step * math.ceil(samples / settings.batch_size)
        for result in self.replica.fit(
            self._train,
            self._test,
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            order=lambda epoch: torch.from_numpy(epoch_order(samples, settings.seed, epoch)),
        ):
            yield Epoch(*result, payload)

    def step(self, batch: Array) -> float:
        loss_sum = self.replica.train_step(self._train, torch.tensor(batch))
        return self.replica.total(loss_sum) / len(batch)
