"""A small problem with all that makes exact resumption hard."""

import numpy as np

import impl
from impl import nn, optim
from impl.train import Callback, Trainer

RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.standard_normal((103, 6))
DATA = INPUTS, (INPUTS[:, :3] + 0.3 * RANDOM.standard_normal((103, 3))).argmax(1)
BATCH, STEPS_PER_EPOCH = 20, 6  # the last batch has 3 samples


def network(norm=nn.LayerNorm):
    impl.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), norm(9), nn.Tanh(), nn.Dropout(0.2), nn.Linear(9, 3))


def trainer(workers=1, scheduler="threads", *, kind="adam", model=None, device="cpu", **options):
    model = (model or network()).to(device)
    if kind == "adam":
        optimizer = optim.Adam(model.parameters(), 0.02)
    else:
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    options = {"schedule": optim.lr_scheduler.CosineAnnealingLR(optimizer, 30), "seed": 1} | options
    return Trainer(model, optimizer, nn.CrossEntropyLoss(), workers, scheduler, **options)


def trained(*arguments, epochs=3, callbacks=(), **options):
    with trainer(*arguments, **options) as made:
        made.fit(DATA, epochs, BATCH, DATA, callbacks=callbacks)
    return made


def bits(trainer):
    """Of all that training changes."""
    state = trainer.optimizer.state_dict()
    tensors = [*trainer.model.state_dict().values()]
    tensors += [x for each in state["state"].values() for x in each.values()]
    return (
        [each.numpy(force=True).tobytes() for each in tensors],
        state["param_groups"],
        trainer.steps,
    )


class At(Callback):
    """Calls a function of the trainer after each of the given steps, once."""

    def __init__(self, actions):
        self.actions = dict(actions)

    def on_step(self, trainer):
        self.actions.pop(trainer.steps, id)(trainer)
