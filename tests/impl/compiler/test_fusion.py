"""Fused steps give the eager bits and torch's values, and do as little as they should."""

import contextlib
import re
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import impl
from impl import nn
from impl.backend.cpu.layers import add_halves
from impl.backend.graph.fused import fused
from impl.backend.native import machine, runtime
from impl.backend.threads import limited_threads
from tests.impl.compiler.twins import agree, bits, training
from tests.impl.test_programs import IN_PLACE, PURE, STEPS as BASIC, VIEWS
from tests.torch_oracle import assert_close

MORE = {
    "mean": lambda fw, a, b, n: a - a.mean((0, -1)[: n + 1], keepdim=True),
    "total": lambda fw, a, b, n: a * b.mean(),
    "rms": lambda fw, a, b, n: a * (a.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt(),
    "silu": lambda fw, a, b, n: fw.nn.functional.silu(a) * b,
    "layer_norm": lambda fw, a, b, n: fw.nn.functional.layer_norm(a, a.shape[-1:], eps=0.5),
    "batch_norm": lambda fw, a, b, n: fw.nn.functional.batch_norm(
        a + b, None, None, None, None, True, eps=0.5
    ),
    "permute": lambda fw, a, b, n: a.transpose(n, -1),
    "contiguous": lambda fw, a, b, n: a.contiguous().clone(),
    "regroup": lambda fw, a, b, n: a.reshape(*a.shape[::-1]).clone(),
    "expand": lambda fw, a, b, n: a.expand(2, *a.shape).sum(0) if a.ndim < 4 else a * 1,
    "flip": lambda fw, a, b, n: a.flip(-n),
    "halves": lambda fw, a, b, n: a.chunk(2, -n)[-1],
    "constant": lambda fw, a, b, n: a * (fw.arange(a.shape[-1]) + n).to(a.dtype).sqrt(),
    "zeros": lambda fw, a, b, n: fw.zeros(a.shape, dtype=a.dtype),
    "conv": lambda fw, a, b, n: fw.nn.functional.conv2d(a, a[:, :, :3, :2].tanh() / 9, padding=n),
    "pool": lambda fw, a, b, n: fw.nn.functional.avg_pool2d(a, 3, 1, 1),
}
STEPS = BASIC | MORE
SHAPES = [(6, 6, 5, 6), (2, 17, 17), (40, 33), (3, 3, 4, 20), (700, 3, 18)]
NAMES = st.one_of([st.sampled_from(list(table)) for table in (PURE, MORE, MORE, VIEWS, IN_PLACE)])
PROGRAMS = st.lists(
    st.tuples(NAMES, st.integers(1, 6), st.integers(1, 8), st.integers(0, 2)),
    min_size=4,
    max_size=16,
)


def outcomes(fw, wrap, program, shape, dtype):
    """Run a program on three inputs. It reads and changes its input, weights and a buffer."""
    random = np.random.default_rng(0)

    def drawn(*shape):
        return fw.tensor(random.standard_normal(shape).astype(dtype))

    weights, buffer = (
        [drawn(*shape).requires_grad_(), drawn(shape[-1]).requires_grad_()],
        drawn(*shape),
    )

    def step(x):
        tensors = [buffer, x, weights[1] * 1, weights[0] * x]
        for function, first, second, n in program:
            a, b = (
                tensors[-1 - (first - 1) % len(tensors)],
                tensors[-1 - (second - 1) % len(tensors)],
            )
            with fw.set_grad_enabled(a.requires_grad or function not in IN_PLACE.values()):
                tensors.append(function(fw, a, b, n))
        loss = sum((each * each).mean() for each in tensors[-4:]) + tensors[3].mean()
        grads = fw.autograd.grad(loss, weights, materialize_grads=True)
        return loss.detach(), tensors[-1].detach(), *grads

    step, inputs = wrap(step), [drawn(*shape) for _ in range(3)]
    results = [[each.clone() for each in step(x)] for x in inputs]
    return [*(each for result in results for each in result), *inputs, buffer]


def runnable(steps, shape):
    """Keep those of the steps that torch accepts, and whose results are of a modest size."""
    program = []
    for name, *choices in steps:
        longer = [*program, (STEPS[name], *choices)]
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            if 0 < outcomes(torch, lambda step: step, longer, shape, "d")[1].numel() < 100_000:
                program = longer
    return program


@pytest.mark.slow
@settings(max_examples=40)
@given(PROGRAMS, st.sampled_from(SHAPES), st.sampled_from("ffd"))
def test_a_random_program_has_the_eager_bits_and_torchs_values(monkeypatch, steps, shape, dtype):
    monkeypatch.setattr(runtime, "_CYCLES_PER_THREAD", 1)
    program, compiled = runnable(steps, shape), []
    try:
        with limited_threads(1):
            eager = outcomes(impl, lambda step: step, program, shape, dtype)
    except RuntimeError as error:  # We save other tensors for backward than torch does.
        assert "modified by an inplace operation" in str(error)  # noqa: PT017
        return
    with limited_threads(3):
        fused = outcomes(
            impl, lambda x: compiled.append(impl.compile(x)) or compiled[0], program, shape, dtype
        )
    assert bits(fused) == bits(eager)
    assert compiled[0].replays == 2 or compiled[0].reason
    if dtype == "d":
        for pair in zip(
            fused, outcomes(torch, lambda step: step, program, shape, dtype), strict=True
        ):
            assert_close(*pair, 1e-7)


def launches(step, *args):
    """Return what the replay of a step launches. It must all be in one native call."""
    compiled = impl.compile(step)
    for _ in range(3):
        compiled(*args)
    assert compiled.source.count("native_") == 1
    return re.findall(r"# (.*)", compiled.source)


def test_a_hand_written_norm_and_gate_take_two_passes():
    weight = impl.randn(48)

    def step(x, gate):
        normalised = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight
        return normalised * gate * gate.sigmoid()

    large = [x for x in launches(step, impl.randn(10, 48), impl.randn(10, 48)) if "480" in x]
    assert len(large) == 2


def test_constants_are_folded_and_dead_calls_are_dropped():
    def step(x):
        (x * 3).exp().sum()
        return x + impl.ones(5, 5).tril().cumsum(0) * impl.arange(5).sin()

    assert launches(step, impl.randn(5, 5)) == ["loop over 25: add"]


def test_images_change_their_layout_only_where_they_enter():
    model = nn.Sequential(
        *(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 16, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    x, y = impl.randn(7, 3, 10, 10), impl.randint(16, (7,))
    sizes = [int(x.split()[-1]) for x in launches(training(model), x, y) if "transposition" in x]
    assert {size for size in sizes if size % 7 == 0} == {x.numel()}


def test_neither_recording_nor_replaying_keeps_what_eager_code_would_free():
    def chain(x):
        for _ in range(40):
            x = x.cumsum(0) / 9
        return x

    step, x = impl.compile(chain), impl.randn(4, 1 << 16, dtype=impl.float64)
    tracemalloc.start()
    step(x), step(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert step.replays == 1
    assert peak < 8 * x.numel() * 8


@pytest.mark.parametrize("p", [0.25, 1])
def test_attention_draws_a_new_mask_in_each_replay_and_backward_uses_the_same(p):
    def program(wrap):
        zeros, value = impl.zeros(3, 70, 4), impl.eye(70).repeat(3, 1, 1).requires_grad_()

        def step():
            shares = nn.functional.scaled_dot_product_attention(zeros, zeros, value, dropout_p=p)
            return shares.detach(), impl.autograd.grad(shares.sum(), value)[0]

        step = wrap(step)
        results = [step() for _ in range(3)]
        for shares, grad in results:
            assert (shares == 0).double().mean().item() == pytest.approx(p, abs=0.02)
            assert impl.allclose(shares[shares > 0], impl.tensor(1 / 70 / 0.75))
            assert impl.allclose(grad[..., 0], shares.sum(1))
        masks = impl.stack([shares > 0 for shares, _ in results]).flatten(0, 2).tolist()
        assert len(set(map(tuple, masks))) == (len(masks) if p < 1 else 1)
        return results

    assert agree(program).replays == 2


def test_attentions_gradients_are_right_with_dropout_and_shared_keys():
    def attend(*tensors):
        impl.manual_seed(0)
        return nn.functional.scaled_dot_product_attention(*tensors, dropout_p=0.3, is_causal=True)

    shapes = (2, 19, 3), (1, 18, 3), (18, 2)
    tensors = [impl.randn(shape, dtype=impl.float64, requires_grad=True) for shape in shapes]
    assert impl.autograd.gradcheck(attend, tensors)


@pytest.mark.parametrize("dtype", [impl.float32, impl.float16])
def test_a_copy_that_was_recorded_on_overlapping_tensors_replays_on_others(dtype, device):
    def program(wrap):
        tables = [impl.randn(3, 2, device=device).to(dtype) for _ in range(3)]
        put = wrap(lambda target, source: target.copy_(source))
        put(tables[0][:, 0], tables[0][:, 1])
        put(tables[1][:, 0], tables[2][:, 1])
        return tables

    assert agree(program).replays == 1


def test_a_step_may_write_numbers_into_half_precision(device):
    def fill(x):
        table = impl.zeros_like(x)
        table[1] = 1.5
        return table, x.clone().fill_(2)

    def program(wrap):
        step = wrap(fill)
        return [step(impl.randn(3, 5, device=device).half()) for _ in range(2)]

    assert agree(program).replays == 1


def test_numpy_adds_halves_on_a_processor_that_cannot_convert_them(monkeypatch):
    monkeypatch.setattr(machine, "CONVERTS_HALVES", False)
    monkeypatch.setattr(runtime, "Table", None)  # No generated code may run.
    halves = np.arange(4, dtype=np.float16)
    assert fused(add_halves.__wrapped__)(halves, halves).tolist() == [0, 2, 4, 6]


def test_a_copy_between_overlapping_views_reads_before_it_writes():
    matrix = impl.arange(16.0).view(4, 4)
    matrix[1] = matrix[:, 2]
    assert matrix[1].tolist() == [2, 6, 10, 14]


def test_a_rate_that_is_a_tensor_is_read_after_the_step_has_changed_it():
    weight, rate = impl.zeros(1, requires_grad=True), impl.tensor(1.0)
    optimizer = impl.optim.SGD([weight], rate)

    @impl.compile
    def step():
        weight.sum().backward()
        rate.mul_(0.5)
        optimizer.step()
        optimizer.zero_grad()

    step(), step(), step()
    assert (weight.item(), step.replays) == (-0.875, 2)


def test_a_bad_label_stops_a_replay_before_any_later_write():
    total = impl.zeros(4, 3)

    @impl.compile
    def step(x, y):
        doubled = x * 2
        loss = nn.functional.cross_entropy(doubled, y)
        total.add_(doubled)
        return loss

    step(impl.ones(4, 3), impl.tensor([0, 1, 2, 0]))
    with pytest.raises(IndexError, match="target 3"):
        step(impl.ones(4, 3), impl.tensor([0, 1, 3, 0]))
    assert total.tolist() == [[2] * 3] * 4
