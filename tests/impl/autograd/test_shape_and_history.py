"""`squeeze_`, `unsqueeze_` and `detach_`, which change a tensor but none of its values.

`test_programs.py` also mixes the first two with views and other in-place calls, at random.
"""

import weakref

import pytest
import torch

import impl
from tests.impl.compiler.twins import agree
from tests.torch_oracle import assert_close, assert_matches_torch


def view_follows_a_reshaped_base(fw, y, w):
    row = y[1]
    y.unsqueeze_(0).mul_(w)
    row.add_(w)
    return row * y.squeeze_()


def reshaped_view_changes_its_base(fw, y, w):
    column = y[:, :1]
    first = column[0]
    column.squeeze_(1).mul_(w[:2])
    return y + first.add_(w[2])


def hook_sees_earlier_views(fw, y, w):
    row = y[1]
    y.unsqueeze_(1).register_hook(lambda grad: grad * 2)
    return row * w


def earlier_results_keep_their_history(fw, y, w):
    row, total = y[1], y.sum()
    return y.detach_() * w + row * total


def a_change_cuts_earlier_views(fw, y, w):
    row = y[1]
    inner = row[1:]
    y.detach_().mul_(2)
    return row * w + inner.sum()


def earlier_views_follow_a_new_history(fw, y, w):
    row = y[1]
    y.detach_().add_(w)
    return row * 3


def a_detached_tensor_can_be_a_leaf(fw, y, w):
    total = y.sum()
    y.detach_().requires_grad_()
    return fw.autograd.grad((y * y).sum(), y)[0] * total * w


def a_changed_view_keeps_its_history(fw, y, w):
    base = y.new_zeros(2, 3)
    row = base[0].add_(w)
    base.detach_()
    return row * y


def a_former_leaf_can_be_reshaped(fw, y, w):
    return y.detach().clone().requires_grad_().detach_().unsqueeze_(0).requires_grad_() * w


PROGRAMS = [
    view_follows_a_reshaped_base,
    reshaped_view_changes_its_base,
    hook_sees_earlier_views,
    earlier_results_keep_their_history,
    earlier_views_follow_a_new_history,
    a_detached_tensor_can_be_a_leaf,
    a_changed_view_keeps_its_history,
    a_former_leaf_can_be_reshaped,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_match_torch(program, device):
    assert_matches_torch(lambda fw, x, w: program(fw, x * 1, w), (2, 3), (3,), device=device)


def test_a_change_after_detaching_takes_the_history_of_earlier_views():
    for fw in (impl, torch):
        x, w = fw.ones(2, 3, requires_grad=True), fw.ones(3, requires_grad=True)
        a_change_cuts_earlier_views(fw, x * 1, w).sum().backward()
        assert (x.grad, w.grad.tolist()) == (None, [2, 2, 2])


@pytest.mark.parametrize("program", [*PROGRAMS[:2], *PROGRAMS[3:5], a_change_cuts_earlier_views])
def test_a_replay_gives_the_eager_bits(program):
    def run(wrap):
        w = impl.randn(3, requires_grad=True)

        @wrap
        def step(x):
            result = program(impl, x * w, w)
            return result.detach(), impl.autograd.grad(result.square().sum(), w)

        return [step(impl.randn(2, 3)) for _ in range(3)]

    assert agree(run).replays == 2


def test_a_new_shape_harms_neither_a_saved_tensor_nor_a_history():
    x = impl.tensor([1.0, 2.0], requires_grad=True)
    saved = x * 3
    loss = (saved * saved).sum()
    with impl.no_grad():
        saved.unsqueeze_(1)
    (loss + (saved * impl.tensor([[10.0], [100.0]])).sum()).backward()
    assert x.grad.tolist() == [18 + 30, 36 + 300]


@pytest.mark.parametrize("fw", [impl, torch])
def test_what_torch_refuses_is_refused(fw):
    leaf = fw.ones(1, 2, requires_grad=True)
    for call in (leaf.squeeze_, leaf[:1].squeeze_, (leaf * 1)[0].detach_, fw.ones(2)[1:].detach_):
        with pytest.raises(RuntimeError, match=r"leaf|view"):
            call()
    assert leaf.shape == (1, 2)


def test_a_gradient_never_gets_another_shape_than_its_tensor():
    weight = impl.nn.Parameter(impl.ones(2))
    (kept := weight * 2).retain_grad()
    kept.sum().backward()
    for tensor in (weight, weight.grad, kept):
        with impl.no_grad(), pytest.raises(RuntimeError, match="Use unsqueeze, which"):
            tensor.unsqueeze_(0)
        assert tensor.shape == (2,)


def test_a_view_with_a_cut_history_is_not_changed():
    y = impl.ones(2, requires_grad=True) * 1
    view = y[:1]
    y.detach_()
    with pytest.raises(RuntimeError, match="before its base called detach_"):
        view.mul_(2)
    y[:1].mul_(3)
    assert (y.tolist(), y.requires_grad) == ([3, 1], False)


def test_detaching_frees_the_graph_and_freezes_a_parameter():
    weight = impl.nn.Parameter(impl.ones(2))
    y, loss = weight * 2, weight.sum()
    node = weakref.ref(y.grad_fn)
    assert (y.detach_() is y, y.is_leaf, node()) == (True, True, None)
    weight.detach_()
    loss.backward()
    assert (weight.requires_grad, weight.grad) == (False, None)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"])
def test_a_recurrent_state_can_be_detached(kind):
    layer = getattr(impl.nn, kind)(2, 5)
    state = layer(impl.ones(4, 2)) if "Cell" in kind else layer(impl.ones(3, 4, 2))[1]
    for each in state if "LSTM" in kind else [state]:
        assert not each.detach_().requires_grad


class Reshaping(impl.autograd.Function):
    """Gives its argument another shape, and drops that argument's history."""

    @staticmethod
    def forward(ctx, x):
        return x.unsqueeze_(0).detach_() * 2

    @staticmethod
    def backward(ctx, grad):
        return grad[0] * 2


def test_a_function_may_change_its_argument():
    x = impl.ones(2, requires_grad=True)
    Reshaping.apply(y := x * 3).sum().backward()
    assert (y.shape, y.requires_grad) == ((1, 2), False)
    assert_close(x.grad, torch.full((2,), 6.0))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x, state: x.unsqueeze_(0) * 2, "it changes its arguments in Python"),
        (lambda x, state: state[0].unsqueeze_(0) * x, "it changes "),
        (lambda x, state: Reshaping.apply(y := x * 1) + y, "it calls unsqueeze_ in a hook or a"),
    ],
)
def test_a_step_that_reshapes_what_it_did_not_make_runs_eagerly(step, reason):
    def run(wrap):
        state, inputs = [impl.ones(2)], [impl.randn(2) for _ in range(4)]
        wrapped = wrap(lambda x: step(x, state))
        return [wrapped(x) for x in inputs], inputs, state

    compiled = agree(run)
    assert (compiled.replays, compiled.reason[: len(reason)]) == (0, reason)


def test_a_step_that_detaches_a_parameter_does_so_again_when_it_must():
    def run(wrap):
        weight, seen = impl.ones(2), []
        step = wrap(lambda x: weight.detach_() * x)
        for is_trained in (False, False, True, False, True):
            weight.requires_grad_(is_trained)
            seen += [step(impl.randn(2)), weight.requires_grad]
        return seen

    assert agree(run).replays
