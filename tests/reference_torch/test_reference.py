import weakref

import numpy as np
import psutil
import pytest
import torch

from harness.experiment.choices.models import MLP
from harness.experiment.choices.optimizers import SGD
from harness.experiment.choices.schedules import NoSchedule
from harness.experiment.settings import Settings
from harness.ranks.adapter import open_adapter
from reference_torch.models import mlp

SETTINGS = Settings(
    framework="torch",
    dataset="mnist",
    lr_schedule=NoSchedule(name="none"),
    model=MLP(name="mlp"),
    optimizer=SGD(name="sgd", lr=0.1),
    workers=3,
    train_samples=100,
)


@pytest.mark.parametrize("size", [64, 2])
def test_ddp_gives_the_gradient_of_the_global_batch(workers, mnist, size):
    def work(job, settings, data, start):
        with open_adapter(job, settings, data) as adapter:
            adapter.restore(start)
            adapter.warm_up()
            return adapter.step(np.arange(size)), adapter.gradients()

    start = workers.initial_state(SETTINGS)
    model = mlp(mnist.input_shape, 10, (128, 64))
    model.load_state_dict({name: torch.tensor(each) for name, each in start.weights.items()})
    logits = model(torch.tensor(mnist.standardise(mnist.train.inputs[:size])))
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(mnist.train.labels[:size]))
    expected.backward()
    for loss, gradients in workers.run(work, SETTINGS, start):
        assert loss == pytest.approx(expected.item(), rel=1e-5)
        for name, parameter in model.named_parameters():
            np.testing.assert_allclose(gradients[name], parameter.grad, rtol=1e-4, atol=1e-7)


def test_the_reference_is_tuned_and_stays_on_loopback(workers):
    def work(job, settings, data):
        with open_adapter(job, settings, data) as adapter:
            hosts = {each.laddr.ip for each in psutil.Process().net_connections()}
            views = adapter.strategy.forward.gradient_as_bucket_view
            return hosts, views, adapter.optimizer.defaults["fused"]

    assert workers.run(work, SETTINGS) == [({"127.0.0.1"}, True, True)] * 3


def test_the_process_group_outlives_every_ddp_wrapper(workers):
    """Otherwise a wrapper frees it while holding the GIL, which now and then deadlocks."""

    def work(job, settings, data):
        freed = []
        with open_adapter(job, settings, data) as adapter:
            adapter.warm_up()
            weakref.finalize(adapter.strategy.forward, freed.append, "wrapper")
            weakref.finalize(torch.distributed.group.WORLD, freed.append, "group")
        return list(freed)

    workers.run(work, SETTINGS)  # torch's lazy imports keep a process's first group for good
    assert workers.run(work, SETTINGS) == [["wrapper", "group"]] * 3
