import numpy as np
import pytest

import impl
from impl import nn
from impl.autograd.flat import FlatGradients
from impl.backend.dispatch import taping


@pytest.fixture
def layer():
    return nn.Linear(2, 1)


@pytest.fixture
def flat(layer):
    return FlatGradients(list(layer.parameters()), np.empty(3, np.float32))


def backward(layer, value):
    layer(impl.tensor([[value, value]])).sum().backward()


def doubled(flat):
    gradients = flat.gather().mul_(2)
    flat.scatter()
    return gradients.numpy()


def test_backward_writes_straight_into_one_reused_buffer(layer, flat):
    buffers = []
    for value in (3.0, 4.0):
        layer.zero_grad()
        with taping() as tape:
            backward(layer, value)
        assert np.copyto not in [call.kernel for call in tape.calls]
        buffers.append(doubled(flat))
        assert buffers[-1].tolist() == [2 * value, 2 * value, 2]
    assert np.shares_memory(*buffers)


@pytest.mark.parametrize("keep", [lambda grad: grad, lambda grad: grad.numpy(), lambda g: g[:]])
def test_a_kept_gradient_survives_the_next_step(layer, flat, keep):
    backward(layer, 3.0)
    kept = keep(layer.weight.grad)
    layer.zero_grad()
    assert layer.weight.grad is None
    backward(layer, 4.0)
    assert doubled(flat).tolist() == [8, 8, 2]
    assert kept.tolist() == [[3, 3]]


def test_assigned_and_accumulated_gradients_take_part(layer, flat):
    backward(layer, 3.0)
    old_bias, weight = layer.bias.grad, layer.weight.grad
    layer.bias.grad = assigned = impl.tensor([10.0])
    backward(layer, 4.0)
    assert doubled(flat).tolist() == [14, 14, 22]
    assert (old_bias.item(), assigned.item(), weight.tolist()) == (1, 22, [[14, 14]])


def test_a_gradient_in_an_earlier_buffer_is_not_handed_out(layer, flat):
    backward(layer, 3.0)
    FlatGradients(list(layer.parameters()), np.empty(3, np.float32))
    kept = layer.weight.grad
    layer.zero_grad()
    backward(layer, 4.0)
    assert doubled(flat).tolist() == [8, 8, 2]
    assert kept.tolist() == [[3, 3]]
