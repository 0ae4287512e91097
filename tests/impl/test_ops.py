import itertools
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import impl
from tests.impl.compiler.twins import agree
from tests.torch_oracle import OURS, assert_close, assert_matches_torch

BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, operator.eq, operator.ne]
DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]
LABELS = np.array([3, 0, 4, 1, 1])
TIES = np.array([[2, 2, 0], [0, 0, 0], [2, 1, 0]], np.float32)
EXTREMES = np.array([[np.nan, 1, -1], [np.inf, 0, 2], [-np.inf, 1, 2], [1e4, -1e4, 0]], np.float32)


def cross_entropy(**options):
    return lambda fw, x, y: fw.nn.functional.cross_entropy(x, y, **options)


def linear(fw, *args):
    return fw.nn.functional.linear(*args)


def relu(fw, x):
    return fw.nn.functional.relu(x)


CASES = {
    "numbers": (lambda fw, a: (2 - a) * 3 / 4 + 1 / (a * a + 1), (2, 3)),
    "numpy number": (lambda fw, a: np.float64(2) * a + np.int64(1), (2, 3)),
    "alpha": (lambda fw, a, b: a.add(b, alpha=2).sub(b, alpha=0.5), (2, 3), (3,)),
    "alpha after promotion": (lambda fw, a, b: a.add(b, alpha=2), (1,), np.array([200], "u1")),
    "equal to an array": (lambda fw, a: (a.cpu() == LABELS[::-1].copy()).to(a.device), LABELS),
    "long sum": (lambda fw, a: a.mean(0), np.full((1_000_000, 3), 0.1, "f")),
    "long bias sum": (
        lambda fw, x, w, b: linear(fw, x * 0, w, b).mean(),
        (100_000, 1),
        (2, 1),
        (2,),
    ),
    "0-d index": (lambda fw, a, row: a[row], (5, 2), np.array(3)),
    "neg": (lambda fw, a: -a, (2, 3)),
    "pow": (lambda fw, a: a**3 + a**0, (2, 3)),
    "used twice": (lambda fw, a: a * a + a, (2, 3)),
    "mixed types": (lambda fw, a, b: a * b, (2, 3), np.linspace(1, 2, 3)),
    "to float64": (lambda fw, a: a.to(fw.float64), (2, 3)),
    "to int64": (lambda fw, a: (a * 9).to(fw.int64), (2, 3)),
    "matmul": (lambda fw, a, b: a @ b, (2, 3), (3, 4)),
    "matmul batched": (lambda fw, a, b: a @ b, (5, 1, 2, 3), (6, 3, 4)),
    "matrix vector": (lambda fw, a, b: a @ b, (2, 3), (3,)),
    "vector matrix": (lambda fw, a, b: a @ b, (3,), (2, 3, 4)),
    "dot": (lambda fw, a, b: a @ b, (3,), (3,)),
    "sum": (lambda fw, a: a.sum(), (2, 3)),
    "sum dims": (lambda fw, a: a.sum((0, -1), keepdim=True), (2, 3, 4)),
    "sum 0-d": (lambda fw, a: a.sum(0), ()),
    "sum of bools": (lambda fw, a: a.sum(), LABELS > 0),
    "mean": (lambda fw, a: a.mean(1), (2, 3, 4)),
    "mean of nothing": (lambda fw, a: a.mean(), (0, 3)),
    "argmax": (lambda fw, a: a.argmax(1) + a.argmax(), (2, 5)),
    "clone": (lambda fw, a: a.clone(), (2, 3)),
    "reshape": (lambda fw, a: a.T.reshape(-1, 3), (3, 4)),
    "view": (lambda fw, a: a.view((4, 3)), (3, 4)),
    "flatten": (lambda fw, a: a.flatten(1, 2), (2, 3, 4, 5)),
    "flatten empty": (lambda fw, a: a.flatten(1), (0, 3, 4)),
    "flatten 0-d": (lambda fw, a: a.flatten(), ()),
    "transpose": (lambda fw, a: a.transpose(0, -1), (2, 3, 4)),
    "slices": (lambda fw, a: a[1:, None, ..., ::2], (3, 4, 5)),
    "one element": (lambda fw, a: a[1, -1], (3, 4)),
    "repeated rows": (lambda fw, a, rows: a[rows], (5, 2), LABELS),
    "linear": (linear, (5, 3), (4, 3), (4,)),
    "linear without bias": (linear, (5, 3), (4, 3)),
    "linear 1-d": (linear, (3,), (4, 3), (4,)),
    "linear 3-d": (linear, (2, 5, 3), (4, 3), (4,)),
    "linear empty": (linear, (0, 3), (4, 3), (4,)),
    "linear strided": (lambda fw, x, w, b: linear(fw, x.T, w.T, b[::2]).T, (3, 5), (3, 4), (8,)),
    "ties": (lambda fw, a: a.max() + a.amin(0) + a.max(0).values + a.maximum(a.flip(0)), TIES),
    "at the bounds": (
        lambda fw, a: a.clamp(0, 2) + a.abs() + a.std(1)[:, None] + a.norm(dim=0),
        TIES,
    ),
    "zero to a power": (lambda fw, a: a ** a.flip(0) + 2**a, TIES),
    "masked softmax": (lambda fw, a: a.softmax(1) + a.logsumexp(1, True), EXTREMES[2:]),
    "large logits": (lambda fw, a: a.sigmoid() + fw.nn.functional.logsigmoid(a), EXTREMES[3]),
    "NumPy's names": (lambda fw, a: a.sum(axis=1, keepdims=True) + a.argmax(axis=0), (2, 3)),
    "a cast of an expanded tensor": (lambda fw, a: a.expand(2, 5).float().view(-1), LABELS),
    "a result is no view": (lambda fw, a, b: fw.no_grad()(a.max)(0)[0].add_(b), (2, 3), (3,)),
    "reciprocal": (lambda fw, a: (lambda y: (1 / y) * y.add_(1))(a * 1), (2, 3)),
    "lerp at the far end": (lambda fw, a: (a * 1e8).lerp(a, 1.0), (3,)),
    "some parts": (lambda fw, a: a.unbind(1)[2] * a.split([1, 3], 1)[0][:, 0], (3, 4)),
    "half against a number": (lambda fw, a: a.half() == 0.1, np.array([0.1, 0.2], "f")),
    "tensors in lists": (lambda fw, a: a[:, [fw.tensor([0]), fw.tensor([2])]], (2, 3)),
    "a size plus a tuple": (lambda fw, a: fw.Tensor(a.shape + (4,)).fill_(1).to(a), (2, 3)),  # noqa: RUF005
    "Python's types": (lambda fw, a: a.to(float) * fw.ones(3, dtype=int), (2, 3)),
    "exact logarithms": (lambda fw, a: (2**a).log2().floor() + (10**a).log10().floor(), LABELS),
    "nan_to_num": (lambda fw, a: a.nan_to_num() + a.nan_to_num(1, 2, 3), EXTREMES),
    "nan_to_num only once": (lambda fw, a: a.nan_to_num(np.inf, -np.inf, 5), EXTREMES),
    "nan_to_num_": (lambda fw, a: a.half().nan_to_num_(None).float(), EXTREMES),
    "normal without spread": (lambda fw, a: fw.normal(a, a[0] * 0) + fw.normal(a, 0), (2, 3)),
    "bincount": (lambda fw, a: a.bincount(a.float() / 4, 7) + a.byte().bincount(None, 7), LABELS),
    "bincount of nothing": (lambda fw, a: a.bincount(a.float(), 2), LABELS[:0]),
    "unique NaNs": (lambda fw, a: fw.cat([a, a]).detach().unique(), EXTREMES),
    "unique columns": (lambda fw, a: fw.cat(a.T.unique(True, True, True, 1)[1:]), TIES > 0),
    "short vectors": (lambda fw, a, b: fw.nn.CosineSimilarity(1, 2.5)(a, b), TIES, (3,)),
    "prelu at 0": (lambda fw, a, w: fw.nn.functional.prelu(a - 1, w), TIES, (3,)),
    "relu": (relu, (5, 3)),
    "relu 0-d": (relu, ()),
    "relu strided": (lambda fw, a: relu(fw, a.T).T[::2].sum(), (5, 3)),
    "relu extremes": (relu, EXTREMES),
    "cross-entropy": (cross_entropy(), (5, 7), LABELS),
    "cross-entropy float64": (cross_entropy(), np.sin(np.arange(35.0)).reshape(5, 7), LABELS),
    "cross-entropy sum": (cross_entropy(reduction="sum"), (5, 7), LABELS),
    "cross-entropy none": (cross_entropy(reduction="none", ignore_index=0), (5, 7), LABELS),
    "cross-entropy ignored": (cross_entropy(ignore_index=1), (5, 7), LABELS),
    "cross-entropy all ignored": (cross_entropy(ignore_index=1), (2, 7), LABELS[3:]),
    "cross-entropy empty": (cross_entropy(), (0, 7), LABELS[:0]),
    "cross-entropy extremes": (cross_entropy(reduction="none"), EXTREMES, np.ones(4, int)),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_torch(case, device):
    assert_matches_torch(*CASES[case], device=device)


@given(st.sampled_from(BINARY), mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3))
def test_broadcasting_matches_torch(device, op, shapes):
    assert_matches_torch(lambda fw, a, b: op(a, b), *shapes.input_shapes, device=device)


@pytest.mark.parametrize("op", [operator.add, operator.mul, operator.truediv])
def test_promotion_matches_torch(op, device):
    def operands(fw):
        return [fw.ones(shape, dtype=getattr(fw, name)) for name in DTYPES for shape in [(), (2,)]]

    tensors = list(zip(operands(OURS[device]), operands(torch), strict=True))
    numbers = [(number, number) for number in (True, 3, 2.5)]
    for (a, their_a), (b, their_b) in itertools.product(tensors, tensors + numbers):
        assert_close(op(a, b), op(their_a, their_b))
        assert_close(op(b, a), op(their_b, their_a))


def test_in_place_calls_match_torch(device):
    def change(fw):
        x = fw.ones(3, 2)
        x[0] += 2
        x[fw.tensor(1)].mul_(fw.tensor([2, 3]))
        x[2, 1] = 7
        x.T.sub_(fw.tensor([1.0, 2.0, 3.0], dtype=fw.float64), alpha=0.5).div_(4)
        return x

    assert_close(change(OURS[device]), change(torch))


def test_the_oracle_can_fail():
    def wrong_gradient(fw, a):
        return a * 2 - a.detach() if fw is impl else a * 1

    with pytest.raises(AssertionError):
        assert_matches_torch(wrong_gradient, (2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a + a.new_ones(2), RuntimeError, r"\(2, 3\) and \(2,\) do not broadcast"),
        (lambda a: a + "1", TypeError, "a tensor or a number"),
        (lambda a: a @ a, RuntimeError, "cannot be multiplied"),
        (lambda a: a.T.view(6), RuntimeError, "cannot become"),
        (lambda a: a.reshape(-2, 3), RuntimeError, "not a shape"),
        (lambda a: a.fill_(None), TypeError, "a tensor or a number"),
        (lambda a: a.to(np.float32), TypeError, "such as impl.float32"),
        (lambda a: impl.Tensor(1.5), TypeError, "impl.tensor"),
        (lambda a: a.sum(2), IndexError, "out of range"),
        (lambda a: a[a.T == 1], IndexError, r"mask of shape \(3, 2\) does not fit"),
        (lambda a: a.long().masked_fill(a > 0, -np.inf), RuntimeError, "without overflow"),
        (lambda a: a.byte().clamp(0, 256), RuntimeError, "without overflow"),
        (lambda a: impl.tensor([300], dtype=impl.uint8), RuntimeError, "without overflow"),
        (lambda a: a.max(keepdim=True), TypeError, "keepdim needs dim"),
        (lambda a: a[a], IndexError, "integers or bools"),
        (
            lambda a: a.gather(1, a.new_tensor([[-1]]).long()),
            IndexError,
            "index -1 is out of bounds",
        ),
        (lambda a: impl.cat([a, a.T]), RuntimeError, r"tensor 1 has shape \(3, 2\)"),
        (lambda a: a.long() // 0, ZeroDivisionError, "by zero"),
        (lambda a: impl.zeros(1, layout=None), TypeError, "layout"),
        (lambda a: a[0].bincount(), RuntimeError, "a vector of integers"),
        (lambda a: (-a[0]).long().bincount(), RuntimeError, "no negative values, got -1"),
        (lambda a: a[0].long().bincount(a), RuntimeError, r"weights must have shape \(3,\)"),
        (lambda a: a[:0].unique(dim=1), RuntimeError, "nothing to compare"),
        (lambda a: a.masked_select(a), RuntimeError, "a bool mask"),
        (lambda a: a.masked_select(a.T > 0), RuntimeError, "do not broadcast"),
        (lambda a: impl.normal(a, -a), RuntimeError, "std must be 0 or more"),
        (lambda a: impl.normal(a, -1), RuntimeError, "std must be 0 or more"),
        (lambda a: impl.normal(a, 1, (2,)), TypeError, "size only if"),
        (lambda a: impl.normal(a, dtype=impl.half), TypeError, "dtype only if"),
        (lambda a: impl.normal(0, 1), TypeError, "needs a size"),
        (lambda a: a.random_(3, 3), RuntimeError, "cannot draw from 3 to below 3"),
        (lambda a: a.byte().random_(257), RuntimeError, "within 0 to 255"),
        (lambda a: impl.nn.functional.prelu(a, a[:, 0]), RuntimeError, "for each channel"),
        (lambda a: impl.cosine_similarity(a.long(), a.long()), RuntimeError, "floating point"),
        (lambda a: a.item(), RuntimeError, "6 elements"),
        (lambda a: linear(impl, a, a.T), RuntimeError, "does not fit"),
        (lambda a: linear(impl, a, a, a[0]), RuntimeError, "bias must be"),
        (
            lambda a: linear(impl, a.numpy(force=True), a),
            TypeError,
            "numpy.ndarray. See impl.tensor",
        ),
        (lambda a: cross_entropy()(impl, a, a.new_tensor([0, 3]).long()), IndexError, "target 3"),
        (lambda a: cross_entropy()(impl, a, a.new_tensor([-1, 0]).long()), IndexError, "target -1"),
        (
            lambda a: cross_entropy()(impl, a, impl.tensor([0])),
            ValueError,
            r"got \(2, 3\) and \(1,\)",
        ),
        (lambda a: cross_entropy(size_average=True)(impl, a, a), TypeError, "size_average"),
    ],
)
def test_bad_arguments_are_named(call, error, message, device):
    with pytest.raises(error, match=message):
        call(impl.ones(2, 3, device=device)).tolist()  # a GPU's faults show once it is read


def test_unique_and_bincount_pass_gradients():
    x = impl.tensor([7.0, 3.0, 7.0], requires_grad=True)
    (x.unique() * impl.tensor([1, 2])).sum().backward()
    assert x.grad.tolist() == [2, 1, 0]
    totals = impl.tensor([1, 0, 1]).bincount(x)
    assert impl.autograd.grad(totals, x, impl.tensor([4.0, 5.0]))[0].tolist() == [5, 4, 5]


@pytest.mark.parametrize("name", ["bincount", "unique"])
def test_a_shape_that_depends_on_the_data_is_never_replayed(name):
    class Inside(impl.autograd.Function):
        forward = staticmethod(lambda ctx, x: getattr(x, name)())

    def reason(function):
        def program(wrap):
            step = wrap(lambda x: function(x) + 1)
            return [step(impl.tensor([0, 1, n])) for n in range(4)]

        return agree(program).reason

    assert reason(getattr(impl, name)) == "it reads a tensor's value"
    assert reason(Inside.apply).endswith("whose shapes depend on the data")


def test_normal_has_the_given_moments(device):
    impl.manual_seed(0)
    mean, std = impl.tensor([-3.0, 50.0], device=device), impl.tensor([0.5, 4.0], device=device)
    for drawn, expected in [
        (impl.normal(mean.expand(9000, 2), std), [[-3, 50], [0.5, 4]]),
        (impl.normal(2, std.expand(9000, 2)), [[2, 2], [0.5, 4]]),
        (impl.normal(-3, 0.5, (9000, 1), device=device, requires_grad=True), [[-3], [0.5]]),
    ]:
        assert drawn.is_leaf
        np.testing.assert_allclose([drawn.mean(0).tolist(), drawn.std(0).tolist()], expected, 0.05)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "float16"])
@pytest.mark.parametrize("bounds", [(), (2,), (1, 2), (1, None)], ids=str)
def test_random_covers_torchs_range(dtype, bounds):
    def drawn(fw):
        fw.manual_seed(0)
        x = fw.empty(30_000, dtype=getattr(fw, dtype))
        return x.random_(*bounds).min().item(), x.max().item()

    assert drawn(impl) == drawn(torch)


def test_a_replay_draws_anew_as_an_eager_step_does(device):
    def draw(x):
        return (
            x.long().random_(),
            x.clone().random_(to=9),
            impl.normal(x, x),
            impl.normal(1, 2, [3]),
        )

    def program(wrap):
        step = wrap(draw)
        return [step(impl.full((3,), n + 0.5, device=device)) for n in range(3)]

    step = agree(program)
    assert step.replays == 2
    with pytest.raises(RuntimeError, match="std must be 0 or more"):
        step(impl.full((3,), -1.0, device=device))[2].tolist()


def assigned(key):
    def assign(a, b):
        a[key(a)] = b
        return a

    return assign


REFUSE_ANOTHER_TYPE = {
    "scatter": lambda a, b: a.scatter(0, a.long(), b),
    "scatter_": lambda a, b: a.scatter_(0, a.long(), b),
    "scatter of nothing": lambda a, b: a.scatter(0, a.long()[:0], b),
    "scatter_add": lambda a, b: a.scatter_add(0, a.long(), b),
    "scatter_add_": lambda a, b: a.scatter_add_(0, a.long(), b),
    "by a tensor": assigned(lambda a: a.long()),
    "by a list": assigned(lambda a: [1, 0]),
    "one value by a list": lambda a, b: assigned(lambda a: [1])(a, b[0]),
    "by a mask": assigned(lambda a: a == 0),
}
CONVERT_ANOTHER_TYPE = {
    "scatter of a number": lambda a, b: a.scatter(0, a.long(), 3),
    "by a slice": assigned(lambda a: slice(None)),
    "by True": assigned(lambda a: True),
    "by a 0-d tensor": lambda a, b: assigned(lambda a: a.long()[0])(a, b[0]),
    "one value by a mask": lambda a, b: assigned(lambda a: a == 0)(a, b[:1]),
    "lerp by one weight": lambda a, b: a.lerp(a + 1, b[0]),
}


@pytest.mark.parametrize("name", REFUSE_ANOTHER_TYPE)
def test_a_source_of_another_type_is_refused_as_in_torch(name):
    call = REFUSE_ANOTHER_TYPE[name]
    with pytest.raises(RuntimeError, match=r"dtype|did not match"):
        call(torch.zeros(2), torch.ones(2).double())
    with pytest.raises(RuntimeError, match=r"one dtype, got impl\.float32 and impl\.float64"):
        call(unchanged := impl.zeros(2), impl.ones(2).double())
    assert unchanged.tolist() == [0, 0]


@pytest.mark.parametrize("name", CONVERT_ANOTHER_TYPE)
def test_a_source_of_another_type_is_converted_where_torch_does(name):
    call = CONVERT_ANOTHER_TYPE[name]
    assert_close(*(call(fw.zeros(2), fw.tensor([0.25, 2]).double()) for fw in (impl, torch)))


def test_lerp_and_isclose_promote_another_type():
    narrow, wide = impl.ones(1), impl.tensor([1 + 2**-40], dtype=impl.float64)
    assert narrow.lerp(wide, 0.5).item() == 1 + 2**-41
    assert (narrow.allclose(wide), narrow.allclose(wide, 0, 0)) == (True, False)


@pytest.mark.parametrize("fw", [impl, torch])
def test_scatter_add_takes_no_number(fw):
    with pytest.raises(TypeError, match=r"scatter_add.*Tensor, not float"):
        fw.zeros(2).long().scatter_add(0, fw.tensor([0]), 1.5)
