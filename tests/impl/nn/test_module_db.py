"""Compare layers with torch's on its own samples, those of its `module_db`."""

import functools
import re
import warnings

import pytest
import torch

import impl
from impl import nn
from impl.pytree import leaves, map_leaves
from tests.impl.compiler.twins import bits
from tests.impl.test_op_db import assert_same, translate, with_gradients

pytestmark = pytest.mark.slow

# `test_op_db` has loaded torch's tables, and has undone what that does to the settings.
from torch.testing._internal.common_modules import module_db  # noqa: E402

# test_layers.py has the layers that are not listed here.
CHOSEN = re.compile(
    r"(RNN|LSTM|GRU)(Cell)?|Transformer(DecoderLayer)?|RMSNorm|InstanceNorm2d|Conv1d|ConvTranspose2d"
    r"|.*Pool1d|AdaptiveMaxPool2d|.*Pad[12]d|ELU|ReLU6|Hardswish|Softplus|(SmoothL1|Huber|KLDiv)Loss"
    r"|PReLU"
)
MODULES = {x.module_cls.__name__: x for x in module_db}
MODULES = {name: x for name, x in MODULES.items() if CHOSEN.fullmatch(name) and hasattr(nn, name)}
FUNCTIONS = {torch.nn.functional.gelu: nn.functional.gelu}


def twins(name, device):
    """Yield for each sample both layers in one state, and both frameworks' arguments."""
    torch.default_generator.manual_seed(0)
    info = MODULES[name]
    samples = info.module_inputs_func(info, "cpu", torch.float64, True, training=True)
    # A transformer's many samples differ only in options that do not depend on the device.
    for sample in samples[:: 5 if device == "cuda" and name.startswith("Transformer") else 1]:
        options = sample.constructor_input.args, sample.constructor_input.kwargs
        theirs = info.module_cls(*options[0], **options[1]).double()
        args, kwargs = map_leaves(lambda x: FUNCTIONS.get(x, x), options)
        ours = getattr(nn, name)(*args, **kwargs).double().to(device)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        ours.load_state_dict(theirs.state_dict())
        arguments = map_leaves(as_leaf, (sample.forward_input.args, sample.forward_input.kwargs))
        yield ours, theirs, translate(arguments, {}, False, device), arguments


def as_leaf(x):
    return x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x


def test_all_the_chosen_layers_exist():
    assert len(MODULES) == 35


@pytest.mark.parametrize("name", MODULES)
def test_values_and_gradients_match_and_a_replay_gives_the_eager_bits(name, device):
    with warnings.catch_warnings(action="ignore"):
        for ours, theirs, our_arguments, arguments in twins(name, device):
            if name.startswith("Transformer"):  # Some have dropout.
                ours.eval(), theirs.eval()
            actual = list(leaves(ours(*our_arguments[0], **our_arguments[1])))
            expected = list(leaves(theirs(*arguments[0], **arguments[1])))
            for got, want in zip(actual, expected, strict=True):
                assert_same(got, want)
                assert got.is_contiguous() or not want.is_contiguous()
            actual, expected = ([x for x in each if x.requires_grad] for each in (actual, expected))
            seeds = [torch.randn_like(each) for each in expected]
            torch.autograd.backward(expected, seeds)
            impl.autograd.backward(actual, translate(seeds, {}, False, device))
            pairs = (
                [*leaves(x), *layer.parameters()]
                for x, layer in [(our_arguments, ours), (arguments, theirs)]
            )
            for got, want in zip(*pairs, strict=True):
                if getattr(want, "requires_grad", False):
                    assert_same(got.grad, want.grad)
        assert_replays(ours.train(), *our_arguments)


def assert_replays(layer, args, kwargs):
    def call(parameters, *args, **kwargs):  # `with_gradients` differentiates by all arguments.
        return layer(*args, **kwargs)

    step, args = (
        impl.compile(functools.partial(with_gradients, call)),
        ([*layer.parameters()], *args),
    )
    step(*args, **kwargs)
    for each in leaves(args):
        if getattr(each, "requires_grad", False):
            each.data.mul_(0.7)
    results = []
    for run in (step, step.__wrapped__):
        impl.manual_seed(0)
        results.append(bits(run(*args, **kwargs)))
    assert results[0] == results[1]
    assert step.replays
