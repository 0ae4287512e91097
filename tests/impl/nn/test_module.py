import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

import impl
from impl import models, nn
from impl.train import Trainer
from reference_torch import models as torch_models
from tests.impl.compiler.twins import agree, batches, network, training
from tests.torch_oracle import assert_close, torch_state


def tied(fw):
    class Net(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.late = None
            shared = fw.nn.Linear(2, 2)
            self.body = fw.nn.Sequential(shared, fw.nn.ReLU(), shared, fw.nn.Flatten())
            self.scale = fw.nn.Parameter(fw.ones(1))
            self.late = fw.nn.ReLU()

        def forward(self, x):
            return self.body(x) * self.scale

    return Net()


@pytest.mark.parametrize("listing", ["named_parameters", "named_modules", "named_children"])
def test_members_are_listed_as_in_torch(listing):
    ours, theirs = ([name for name, _ in getattr(tied(fw), listing)()] for fw in (impl, torch))
    assert ours == theirs


def test_a_shared_layer_runs_twice_and_sums_its_gradients():
    impl.manual_seed(3)
    ours, theirs, x = tied(impl), tied(torch), np.linspace(-2, 2, 8, dtype="f").reshape(4, 2)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    theirs.load_state_dict(torch_state(ours))
    ours(impl.tensor(x)).sum().backward()
    theirs(torch.tensor(x)).sum().backward()
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert expected.grad.abs().sum() > 0
        assert_close(actual.grad, expected.grad)


def test_the_mlp_is_the_references():
    ours, theirs = (each.mlp((1, 28, 28), 10, (128, 64)) for each in (models, torch_models))
    theirs.load_state_dict(torch_state(ours))
    x = impl.randn(5, 1, 28, 28)
    assert_close(ours(x), theirs(torch.tensor(x.numpy())))
    assert sum(each.numel() for each in ours.parameters()) == 109_386


def test_linear_starts_uniform_within_torchs_bound():
    impl.manual_seed(0)
    for parameter in nn.Linear(100, 2000).parameters():
        drawn = parameter.detach().numpy()
        assert -0.1 <= drawn.min() < -0.099 < 0.099 < drawn.max() <= 0.1
        assert drawn.std() == pytest.approx(0.1 / 3**0.5, rel=0.05)


def test_a_load_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 3)
    before = layer.weight.tolist()
    with pytest.raises(RuntimeError, match=r"extra is unexpected; bias has shape \(4,\)"):
        layer.load_state_dict({"weight": impl.ones(3, 2), "bias": impl.ones(4), "extra": None})
    assert layer.weight.tolist() == before
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_on_its_own(duplicate):
    original = nn.Linear(2, 1)
    twin = duplicate(original)
    assert twin.weight.tolist() == original.weight.tolist()
    twin(impl.ones(1, 2)).backward()
    impl.optim.SGD(twin.parameters(), lr=1).step()
    assert original.weight.grad is None
    assert_close(twin.weight + 1, original.weight)


def test_a_parameter_cannot_be_replaced_by_a_plain_tensor():
    layer = nn.Linear(2, 1)
    with pytest.raises(TypeError, match="'weight' is a Parameter"):
        layer.weight = layer.weight * 2


def test_modes_reach_every_layer():
    model = tied(impl).eval()
    assert not any(module.training for module in model.modules())
    assert all(module.training for module in model.train().modules())


def assorted(fw):
    net = fw.nn.Module()
    net.register_buffer("late", None)
    net.register_buffer("mask", fw.ones(2), persistent=False)
    net.register_buffer("count", fw.tensor(1))
    net.late = fw.zeros(1)
    net._hooks = []
    net.add_module("first", None)
    net.layers = fw.nn.ModuleList([fw.nn.Linear(1, 1), fw.nn.BatchNorm1d(2), fw.nn.Linear(3, 3)])
    net.layers.insert(1, fw.nn.LayerNorm(4))
    del net.layers[0]
    net.layers += net.layers[-1:]
    net.layers[0] = fw.nn.Embedding(2, 5)
    net.named = fw.nn.ModuleDict({"b": fw.nn.Linear(1, 2), "a": fw.nn.Sequential()})
    net.named["a"].append(fw.nn.Linear(2, 1))
    net.scales = fw.nn.ParameterList([fw.ones(1), fw.nn.Parameter(fw.ones(2))])
    net.first = fw.nn.Linear(1, 1)
    net.first.weight, weight = None, net.first.weight
    net.first.weight = weight
    return net


def test_containers_and_buffers_are_listed_and_converted_as_in_torch():
    def listings(fw):
        net, visited = assorted(fw).double(), []
        net.apply(lambda module: visited.append(type(module).__name__))
        named = [net.state_dict().items(), net.named_buffers(), net.named_parameters("net")]
        return visited, [(k, x.shape, str(x.dtype)[-5:]) for each in named for k, x in each]

    assert listings(impl) == listings(torch)


def test_a_parameter_dict_is_changed_as_torchs_is():
    def seen(fw):
        shared = fw.nn.Parameter(fw.ones(1))
        held = fw.nn.ParameterDict({"c": fw.ones(2), "b": shared})
        held.update(OrderedDict(z=fw.ones(3), a=fw.ones(4)))
        held.update([("y", fw.ones(5)), ("c", fw.ones(6))])
        held |= held.fromkeys("qp", shared)
        held.setdefault("b", fw.ones(7)), held.setdefault("d", fw.ones(8))
        other = held | fw.nn.ParameterDict({"e": fw.ones(9)})
        removed = held.pop("z").shape, held.popitem()[0]
        found = held.get("b") is held.b is other["p"], held.get("z", 1), "a" in held, "z" in held
        listed = [(k, x.shape) for each in (held, other) for k, x in each.named_parameters()]
        other.clear()
        return removed, found, listed, [*held.state_dict()], [*reversed(held)], len(other)

    assert seen(impl) == seen(torch)
    with pytest.raises(TypeError, match="takes tensors, but a is float"):
        nn.ParameterDict({"a": 1.0})


class Chained(nn.Module):
    """Applies the entries of a `ParameterDict` in their order, with a `PReLU` after each."""

    def __init__(self):
        self.shifts = nn.ParameterDict({name: impl.randn(7) for name in "abc"})
        self.rectify = nn.PReLU(7)

    def forward(self, x):
        for shift in self.shifts.values():
            x = self.rectify(x + shift)
        return x


def test_a_compiled_step_follows_a_parameter_dict():
    def program(wrap):
        step, losses = wrap(training(model := network(layer := Chained()))), []
        for change in (
            lambda shifts: None,
            lambda shifts: shifts.update([(name, shifts.pop(name)) for name in "bac"]),
            lambda shifts: shifts.update({"a": impl.ones(7)}),
            lambda shifts: shifts.update({"d": impl.ones(7)}),
        ):
            change(layer.shifts)
            losses += [step(*batch) for batch in batches(3)]
        return losses, model.state_dict()

    assert agree(program).replays >= 4


def test_a_compiled_step_follows_the_order_of_any_modules_children():
    layers = nn.Sequential(nn.ReLU(), nn.Sigmoid())
    step, x = impl.compile(lambda x: layers(x)), impl.tensor([-1.0])
    assert [step(x).item() for _ in range(3)] == [0.5] * 3
    assert step.replays
    first = layers[0]
    delattr(layers, "0")
    layers.add_module("0", first)
    assert step(x).item() == x.sigmoid().item()


def test_two_ranks_train_a_parameter_dict_and_slopes_as_a_plain_loop_does():
    ((x, y),) = batches(1, size=7)
    model = network(Chained())
    step = training(expected := copy.deepcopy(model))
    optimizer = impl.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with Trainer(model, optimizer, nn.CrossEntropyLoss(), 2, "threads") as trainer:
        trainer.fit((x, y), epochs=5, batch_size=7)
    for _ in range(5):
        step(x, y)
    assert impl.compare_parameters(model, expected, atol=1e-5) == {}
    assert (model[1].rectify.weight != 0.25).any()


def test_a_converted_model_keeps_its_parameters_and_trains_on():
    layer = nn.Linear(2, 1)
    optimizer, weight = impl.optim.SGD(layer.parameters(), lr=1), layer.weight
    layer(impl.ones(2)).backward()
    layer.to("cpu", impl.float64)(impl.ones(2).double()).backward()
    expected = weight - 2
    optimizer.step()
    assert layer.weight is weight
    assert_close(weight, expected)


def test_the_cnn_is_the_references():
    ours, theirs = (each.cnn((1, 28, 28), 10) for each in (models, torch_models))
    theirs.load_state_dict(torch_state(ours))
    x = impl.randn(5, 1, 28, 28)
    assert_close(ours(x), theirs(torch.tensor(x.numpy())))
    assert sum(each.numel() for each in ours.parameters()) == 20_522


def test_a_wrapper_can_forward_attributes_as_in_torch():
    class Wrapper(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.module, name)

        def forward(self, x):
            return self.module(x) * self.out_features

    wrapper = copy.deepcopy(Wrapper(nn.Linear(2, 3)))
    assert wrapper.__getattr__("module") is wrapper.module
    assert wrapper.weight is wrapper.module.weight
    with pytest.raises(AttributeError, match="'Linear' object has no attribute 'wieght'"):
        _ = wrapper.wieght
    step, x = impl.compile(lambda x: wrapper(x).detach()), impl.ones(2)
    for wrapper.module.out_features in (3, 3, 3, 5):
        assert step(x).equal(wrapper(x))


def test_a_fault_in_a_property_keeps_its_own_message():
    class Faulty(nn.Module):
        width = property(lambda self: self.missing)

    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = Faulty().width
