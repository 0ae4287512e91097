"""Random programs, run under both frameworks. float64 keeps rounding from hiding a fault."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import impl
from tests.torch_oracle import assert_close, assert_matches_torch

pytestmark = pytest.mark.slow

# Each takes two tensors of any shape and a small number. Values stay moderate.
PURE = {
    "add": lambda fw, a, b, n: a + b,
    "sub": lambda fw, a, b, n: a.sub(b, alpha=n),
    "mul": lambda fw, a, b, n: a * b.tanh(),
    "div": lambda fw, a, b, n: a / (1 + b * b),
    "pow": lambda fw, a, b, n: (a.abs() + 1) ** b.sigmoid(),
    "maximum": lambda fw, a, b, n: fw.maximum(a, b),
    "where": lambda fw, a, b, n: fw.where(a > 0.3, a, -b),
    "matmul": lambda fw, a, b, n: a.sin() @ b.transpose(0, -1),
    "cat": lambda fw, a, b, n: fw.cat([a, b, a], -n),
    "stack": lambda fw, a, b, n: fw.stack([a, b], n).mean(0),
    "exp": lambda fw, a, b, n: a.clamp(-1.1, 1.1).exp(),
    "log": lambda fw, a, b, n: (a * a + 1).log().sqrt().add(1).rsqrt() if n else a.cos(),
    "relu": lambda fw, a, b, n: fw.nn.functional.relu(a - 0.1),
    "gelu": lambda fw, a, b, n: fw.nn.functional.gelu(a),
    "softmax": lambda fw, a, b, n: a.softmax(-n),
    "log_softmax": lambda fw, a, b, n: a.log_softmax(-n),
    "sum": lambda fw, a, b, n: a.sum(-n, keepdim=n == 1),
    "var": lambda fw, a, b, n: a.var(-n, correction=0),
    "logsumexp": lambda fw, a, b, n: a.logsumexp(-n),
    "amax": lambda fw, a, b, n: a.amax(-n),
    "cumsum": lambda fw, a, b, n: a.cumsum(-n),
    "rows": lambda fw, a, b, n: a[[0, -1, 0]],
    "detach": lambda fw, a, b, n: a.detach().clone(),
    "clone": lambda fw, a, b, n: a * 1,
}
VIEWS = {
    "slice": lambda fw, a, b, n: a[n:],
    "stride": lambda fw, a, b, n: a[..., ::2],
    "select": lambda fw, a, b, n: a[n],
    "transpose": lambda fw, a, b, n: a.transpose(0, -1),
    "unsqueeze": lambda fw, a, b, n: a.unsqueeze(n),
    "flat copy": lambda fw, a, b, n: fw.stack([a]).view(-1),
}
IN_PLACE = {
    "add_": lambda fw, a, b, n: a.add_(b * 1),
    "mul_": lambda fw, a, b, n: a.mul_(b.sum().tanh()),
    "copy_": lambda fw, a, b, n: a.copy_(b * 2),
    "relu_": lambda fw, a, b, n: a.sub_(0.1).relu_(),
    "fill_": lambda fw, a, b, n: a.fill_(n + 0.5),
    "masked_fill_": lambda fw, a, b, n: a.masked_fill_(a > 0.3, -1),
    "unsqueeze_": lambda fw, a, b, n: a.unsqueeze_(-n),
    "squeeze_": lambda fw, a, b, n: a.squeeze_(-1) if n else a.squeeze_(),
    "put rows": lambda fw, a, b, n: (a.__setitem__([-1], b.mean()), a)[1],
    "put mask": lambda fw, a, b, n: (a.__setitem__(a > 0.3, b.mean()), a)[1],
}
STEPS = PURE | VIEWS | IN_PLACE


def programs(*tables):
    names = st.one_of([st.sampled_from(list(each)) for each in tables])
    step = st.tuples(names, st.integers(1, 6), st.integers(1, 6), st.integers(0, 2))
    return st.lists(step, min_size=3, max_size=14)


def start(fw):
    random = np.random.default_rng(0)
    shapes = [(3, 3), (3,), (2, 1, 3)]
    leaves = [fw.tensor(random.standard_normal(each), requires_grad=True) for each in shapes]
    return leaves, [fw.zeros(3, 3, dtype=fw.float64), *(each * 1 for each in leaves)]


def run_both(program):
    """A step that torch refuses, mostly for its shapes, must be refused by us too."""
    (our_leaves, ours), (their_leaves, theirs) = start(impl), start(torch)
    for name, first, second, n in program:
        i, j = -1 - (first - 1) % len(ours), -1 - (second - 1) % len(ours)
        if not theirs[i].numel() or not theirs[j].numel():
            continue
        results = []
        for fw, tensors in ((impl, ours), (torch, theirs)):
            with contextlib.suppress(RuntimeError, IndexError):
                results.append(STEPS[name](fw, tensors[i], tensors[j], n))
        assert len(results) != 1, name
        for tensors, result in zip((ours, theirs), results, strict=False):
            tensors.append(result)
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine, other, 1e-9)
        assert mine.requires_grad == other.requires_grad

    gradients = []
    for fw, tensors, leaves in ((impl, ours, our_leaves), (torch, theirs, their_leaves)):
        loss = sum(
            (x.flatten() * fw.arange(x.numel()).add(k).double().sin()).sum()
            for k, x in enumerate(tensors)
        )
        try:
            gradients.append(fw.autograd.grad(loss, leaves, materialize_grads=True))
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            gradients.append(None)
    return gradients


def assert_same_gradients(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine, other, 1e-7)


@settings(max_examples=400)
@given(programs(PURE, VIEWS))
def test_expression_graphs_match_torch(program):
    assert_same_gradients(*run_both(program))


@settings(max_examples=400)
@given(programs(VIEWS, IN_PLACE))
def test_changes_through_views_match_torch(program):
    ours, theirs = run_both(program)
    if theirs is not None:  # we may still have what torch lost, but never the other way round
        assert_same_gradients(ours, theirs)


@settings(max_examples=400)
@given(programs(PURE, VIEWS, IN_PLACE))
def test_a_change_to_a_saved_tensor_raises_or_does_no_harm(program):
    ours, _ = run_both(program)
    # With a copy of everything that is saved, torch gives the true gradient in any case.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        _, truth = run_both(program)
    if ours is not None:
        assert_same_gradients(ours, truth)


SHAPE = (3, 4, 3, 2)
PARTS = st.one_of(
    st.integers(-2, 1),
    st.slices(3).filter(lambda each: (each.step or 1) > 0),
    st.sampled_from([None, ..., True, [1, 0], [], np.array([[0], [-1]]), np.array(1)]),
    arrays.arrays(bool, st.sampled_from([(3,), (4,), (3, 4), (3, 2)])),
)


@settings(max_examples=600)
@given(
    st.lists(PARTS, max_size=4).filter(lambda key: sum(x is ... for x in key) < 2), st.booleans()
)
def test_indexing_matches_torch(parts, writes):
    def index(fw, a, value):
        key = tuple(fw.tensor(x) if isinstance(x, np.ndarray) else x for x in parts)
        if not writes:
            return a[key]
        a = a * 1
        a[key] = value * fw.ones(a[key].shape)
        untracked = a.detach().clone()
        untracked[key] = 5
        return a + untracked

    try:
        index(torch, torch.ones(SHAPE), 1)
    except IndexError:
        with np.testing.assert_raises(IndexError):
            index(impl, impl.ones(SHAPE), 1)
    else:
        assert_matches_torch(index, SHAPE, ())
