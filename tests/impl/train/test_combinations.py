"""Drawn combinations of Trainer's features, each against a plain torch loop."""

import contextlib
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import impl
from impl.data.order import epoch_order
from impl.parallel import Pipeline, Strategy, TensorParallel
from impl.train import Callback, Trainer
from tests.torch_oracle import assert_close, torch_state

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
SAMPLES, EPOCHS, SEED = 29, 3, 5
INPUTS, CLASSES = RANDOM.standard_normal((SAMPLES, 4)), RANDOM.integers(3, size=SAMPLES)

LAYOUTS = [
    *({"workers": count} for count in (1, 2, 3)),
    {"workers": 2, "shards": 3},
    {"workers": 3, "strategy": "sharded"},
    {"workers": 2, "strategy": Pipeline(micro_batches=3)},
    {"workers": 4, "strategy": Pipeline(2, micro_batches=2, schedule="gpipe")},
    {"workers": 2, "strategy": "tensor"},
    {"workers": 4, "strategy": TensorParallel(2)},
    {"workers": 2, "strategy": Strategy()},
]
LOSSES = {
    "plain": lambda fw: fw.nn.CrossEntropyLoss(),
    "weighted": lambda fw: fw.nn.CrossEntropyLoss(fw.tensor([1.0, 0.2, 5.0], dtype=fw.float64)),
    "ignored": lambda fw: fw.nn.CrossEntropyLoss(ignore_index=0),
    "a function": lambda fw: lambda out, y: fw.nn.functional.cross_entropy(out, y, ignore_index=1),
}


def hand_written(fw, parameters):
    class Damped(fw.optim.Optimizer):
        elementwise = True

        def __init__(self):
            super().__init__(parameters, {"lr": 0.3})
            self.count = 0

        @fw.no_grad()
        def step(self):
            self.count += 1
            for group in self.param_groups:
                for each in group["params"]:
                    if each.grad is not None:
                        each.add_(each.grad.tanh(), alpha=-group["lr"] / self.count**0.3)

    return Damped()


OPTIMIZERS = {
    "sgd": lambda fw, parameters: fw.optim.SGD(parameters, 0.2, momentum=0.9),
    "adam": lambda fw, parameters: fw.optim.Adam(parameters, 0.02, eps=1e-3),
    "hand-written": hand_written,
}
ACTIONS = {
    "nothing": lambda fw, run: None,
    "freeze": lambda fw, run: run.model[2].requires_grad_(False),
    "add a group": lambda fw, run: run.optimizer.add_param_group(
        {"params": list(run.model[0].parameters()), "lr": 0.05}
    ),
    "set an option": lambda fw, run: setattr(run.model[1], "negative_slope", 0.6),
    "swap a layer": lambda fw, run: run.model.__setitem__(3, fw.nn.Sigmoid()),
    "swap the loss": lambda fw, run: setattr(run, "loss_fn", LOSSES["weighted"](fw)),
}


def build(fw, loss, optimizer):
    fw.manual_seed(0)
    nn = fw.nn
    model = nn.Sequential(
        nn.Linear(4, 7), nn.LeakyReLU(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3)
    )
    made = OPTIMIZERS[optimizer](fw, list(model.double().parameters())[2:])
    schedule = fw.optim.lr_scheduler.ExponentialLR(made, 0.9)
    return SimpleNamespace(model=model, optimizer=made, loss_fn=LOSSES[loss](fw), schedule=schedule)


class Script(Callback):
    def __init__(self, action, at, cut):
        self.action, self.at, self.cut = action, at, cut

    def on_step(self, trainer):
        if trainer.steps == self.at:
            ACTIONS[self.action](impl, trainer)
        if trainer.steps == self.cut:
            raise KeyboardInterrupt


@pytest.mark.filterwarnings("error::RuntimeWarning:tests", "error::impl.compiler.EagerWarning")
@settings(max_examples=20)
@given(
    layout=st.sampled_from(LAYOUTS),
    loss=st.sampled_from(list(LOSSES)),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    action=st.sampled_from(list(ACTIONS)),
    batch_size=st.sampled_from([8, 11]),
    at=st.integers(1, 5),
    cut=st.integers(3, 8),
)
def test_a_run_that_is_cut_and_resumed_ends_as_a_torch_loop(
    layout, loss, optimizer, action, batch_size, at, cut
):
    theirs, steps = build(torch, loss, optimizer), 0
    theirs.model.load_state_dict(torch_state(build(impl, loss, optimizer).model))
    for epoch in range(EPOCHS):
        for rows in torch.tensor(epoch_order(SAMPLES, SEED, epoch)).split(batch_size):
            theirs.model.zero_grad()
            output = theirs.model(torch.tensor(INPUTS)[rows])
            theirs.loss_fn(output, torch.tensor(CLASSES)[rows]).backward()
            theirs.optimizer.step()
            theirs.schedule.step()
            if (steps := steps + 1) == at:
                ACTIONS[action](torch, theirs)

    with tempfile.TemporaryDirectory() as folder:
        for script in (Script(action, at, cut), Script(action, at, None)):
            ours = build(impl, loss, optimizer)
            options = {"seed": SEED, "checkpoints": folder, "checkpoint_every": 2, **layout}
            with (
                Trainer(**vars(ours), scheduler="threads", **options) as made,
                contextlib.suppress(KeyboardInterrupt),
            ):
                made.fit((INPUTS, CLASSES), EPOCHS, batch_size, callbacks=[script])
    assert (made.resumed, made.steps) == (True, steps)
    for name, expected in theirs.model.state_dict().items():
        assert_close(ours.model.state_dict()[name], expected, 1e-6)
