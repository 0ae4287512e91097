"""A checkpoint changes no bit of a step, and only what is kept in memory."""

import gc
import weakref

import pytest

import impl
from impl import nn, optim
from impl.nn import dropout
from impl.parallel import Stepper
from impl.utils.checkpoint import checkpoint, checkpoint_sequential
from tests.impl.compiler.twins import agree, batches, bits, training


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


class Twice(impl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Model(nn.Module):
    """It has draws in and after its segments, one segment inside another, and a shared layer."""

    def __init__(self, call):
        impl.manual_seed(0)
        self.call, self.head = call, nn.Linear(5, 3)
        layers = nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(8, 5)
        self.block = nn.Sequential(*layers)

    def forward(self, x):
        x = self.call(self.block, x)  # No argument of this one requires a gradient.

        def outer(y, *, gain):
            return {"sum": self.call(self.block, Twice.apply(y).tanh()) * gain * x, "name": "a"}, y

        named, same = self.call(outer, nn.functional.dropout(x, 0.2), gain=0.5)
        return self.head(nn.functional.dropout(named["sum"] + same, 0.2))


def test_training_has_the_same_bits_and_is_replayed(device):
    def program(wrap, call=checkpoint):
        step = wrap(training(model := Model(call).to(device)))
        return [step(*x) for x in batches(4, device=device)], model.state_dict(), impl.rand(1)

    assert agree(program).replays == 2
    assert bits(program(lambda step: step)) == bits(program(lambda step: step, directly))


def test_a_retained_graph_and_autograd_grad_work_in_the_modes_of_the_first_call():
    def gradients(call):
        model, x = Model(call), impl.randn(4, 5, requires_grad=True)
        with dropout.switched_off():
            loss = model(x).square().sum()
        loss = loss + model(x).sum()
        with impl.no_grad():
            found = impl.autograd.grad(loss, x, retain_graph=True)
        loss.backward(retain_graph=True), loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return bits([found, x.grad, [each.grad for each in model.parameters()]])

    assert gradients(checkpoint) == gradients(directly)


def test_only_one_segments_activations_live_at_a_time_with_no_garbage_collection():
    outputs, alive = [], []

    def layer(x):
        outputs.append(weakref.ref((y := x.sin())._array))
        alive.append(sum(each() is not None for each in outputs))
        return y

    gc.disable()
    try:
        loss = checkpoint_sequential([layer] * 16, 4, impl.ones(3, requires_grad=True)).sum()
        loss.backward()
    finally:
        gc.enable()
    assert (len(outputs), max(alive)) == (16 + 12, 3 + 4)
    assert not any(each() is not None for each in outputs)


@pytest.mark.parametrize("strategy", ["ddp", "tensor"])
def test_ranks_train_to_the_same_bits(on_ranks, strategy):
    def work(rank, data):
        results = []
        for call in (checkpoint, directly):
            optimizer = optim.SGD((model := Model(call)).parameters(), 0.1)
            stepper = Stepper(model, optimizer, nn.CrossEntropyLoss(), strategy)
            losses = [stepper.step(*batch) for batch in data]
            results.append((losses, [x.tolist() for x in stepper.state_dict().values()]))
            assert stepper._engine.compiled.replays
        return results

    for ours, expected in on_ranks(2, work, batches(5)):
        assert ours == expected


def test_a_second_call_that_would_differ_is_refused():
    x, shift = impl.ones(3, requires_grad=True), impl.ones(3)
    loss = checkpoint(lambda x, shift: (x + shift).sin(), x, shift).sum()
    shift += 1
    with pytest.raises(RuntimeError, match="an input of checkpoint was modified"):
        loss.backward()
    loss = checkpoint(lambda rows: rows.flip(0).flatten() * x, shift).sum()
    shift.unsqueeze_(0)
    with pytest.raises(RuntimeError, match="an input of checkpoint was modified"):
        loss.backward()
    loss = checkpoint(layer := nn.Sequential(nn.Dropout(), nn.Tanh()), x).sum()
    layer.eval()
    with pytest.raises(RuntimeError, match="did other work"):
        loss.backward()


def test_unsupported_arguments_are_refused():
    with pytest.raises(NotImplementedError, match="context_fn"):
        checkpoint(impl.sin, impl.ones(1), context_fn=lambda: None)
    with pytest.raises(ValueError, match="segments must be from 1 to the 1 layers"):
        checkpoint_sequential([impl.sin], 2, impl.ones(1))
