"""Compare with torch on its own samples, for each op in its `op_db` that `impl` also has."""

import functools
import itertools
import re
import warnings
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import pytest
import torch

import impl
from impl import pytree
from tests.impl.compiler.twins import bits

pytestmark = pytest.mark.slow

# Loading them freezes torch's settings, and replaces ours for the property tests.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db
hypothesis.settings.load_profile("seeded")

# Arguments that we refuse. Each refusal must name its argument, and so must the docs.
UNSUPPORTED = {
    "arange": ["dtype"],
    "linspace": ["dtype"],
    "repeat_interleave": ["output_size"],
    "scatter": ["reduce"],
    "einsum": ["diagonal"],
    "norm": ["p"],
    "round": ["decimals"],
    "nn.functional.normalize": ["p"],
    "nn.functional.embedding": ["max_norm", "scale_grad_by_freq", "sparse"],
    "nn.functional.interpolate": ["mode", "antialias"],
}
# Variants of an op in which every sample has such an argument. Of any other, a sample must run.
WHOLLY_REFUSED = {"norm_nuc", "round_decimals_0", "round_decimals_3", "round_decimals_neg_3"}
WHOLLY_REFUSED |= {"nn_functional_interpolate_area", "nn_functional_interpolate_bicubic"}
REPLAYED = 2  # samples of each op
RANDOM = re.compile(r"rand|empty|bernoulli|multinomial|^normal$")
THINNED = {"unique": 23}  # It has 500 samples, of which only every so many is run.
# These have over a thousand samples each, which all run in row-major memory.
THINNED_COLUMN_MAJOR = {"nn.functional.max_pool1d": 7, "nn.functional.max_pool2d": 7}
ADAPTERS = {  # where op_db calls a function in another way than its signature
    "bfloat16": None,  # NumPy cannot carry torch's, so test_op_db_narrow.py runs its samples.
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "where": lambda x, *args: x.where(*args),
    "einsum": lambda tensors, equation: impl.einsum(equation, tensors),
    "zero_": lambda x: x.clone().zero_(),
    "normal_in_place": lambda x, *args: x.clone().normal_(*args),
    "normal_number_mean": lambda std, mean, *args, **kw: impl.normal(mean, std, *args, **kw),
    "nn.functional.embedding": lambda weight, rows, **options: impl.nn.functional.embedding(
        rows, weight, **options
    ),
}


def ours(op):
    """Return `impl`'s function for an op of `op_db`, or None."""
    for name in (op.formatted_name, op.name):  # The first has the variant's name too.
        if name in ADAPTERS:
            return ADAPTERS[name]
    if op.name.startswith("nn.functional."):
        return getattr(impl.nn.functional, op.name.removeprefix("nn.functional."), None)
    function = getattr(impl, op.name, None)
    return function if callable(function) else getattr(impl.Tensor, op.name, None)


OPS = {op.formatted_name: op for op in op_db if ours(op) and op.supported_dtypes("cpu")}
REQUIRED = """
    add sub mul div neg pow exp log sqrt abs tanh sigmoid clamp maximum minimum where sum mean var
    std max min amax amin argmax logsumexp matmul reshape view permute transpose flatten squeeze
    unsqueeze expand cat stack split chunk gather softmax log_softmax __getitem__ masked_fill tril
    conv2d avg_pool2d max_pool2d batch_norm layer_norm embedding dropout relu leaky_relu gelu pad
    linear cross_entropy nll_loss mse_loss binary_cross_entropy_with_logits log2 log10 nan_to_num
    normal masked_select cosine_similarity prelu bincount unique
""".split()  # noqa: SIM905


def cases(*dtypes, names=OPS):
    """Parametrise a test over each op in `names` and each of `dtypes` that it supports."""
    pairs = itertools.product(names, dtypes)
    valid = [(name, dtype) for name, dtype in pairs if OPS[name].supports_dtype(dtype, "cpu")]
    return pytest.mark.parametrize(("name", "dtype"), valid, ids=str)


def to_device(array, device):
    """Return `array` as a tensor on `device`, keeping its row-major or column-major layout."""
    if array.flags.c_contiguous:
        return impl.from_numpy(array).to(device)
    return impl.from_numpy(array.T).to(device).permute(*reversed(range(array.ndim))).detach()


def translate(arguments, made, reversed_layout, device):
    """Return torch's arguments as `impl`'s. `made` maps each of torch's tensors to ours."""

    def convert(value):
        if isinstance(value, torch.Tensor):
            if value not in made:
                array = value.detach().numpy().copy("F" if reversed_layout else "C")
                made[value] = to_device(array, device).requires_grad_(value.requires_grad)
            return made[value]
        if isinstance(value, torch.dtype):
            return getattr(impl, str(value).removeprefix("torch."))
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return device
        return tuple(value) if isinstance(value, torch.Size) else value

    return pytree.map_leaves(convert, arguments, lambda node: isinstance(node, torch.Size))


def fresh_arguments(sample, reversed_layout):
    """Return a sample's `(args, kwargs)` with new tensors, as some have a history or are shared."""

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        array = value.detach().numpy().copy("F" if reversed_layout else "C")
        return torch.from_numpy(array).requires_grad_(value.requires_grad)

    return pytree.map_leaves(copy, ((sample.input, *sample.args), sample.kwargs))


def assert_same(actual, expected):
    """Assert closeness within torch's default tolerances, or ten times those for float32."""
    rtol, atol = {"float16": (1e-3, 1e-5), "float32": (1.3e-5, 1e-4)}.get(
        str(expected.dtype).removeprefix("torch."), (1e-7, 1e-7)
    )
    got, want = actual.numpy(force=True), expected.numpy(force=True)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.tobytes() != want.tobytes():  # Most are equal, which is far quicker to see.
        np.testing.assert_allclose(got, want, rtol, atol)


def is_random(op, sample):
    kwargs = sample.kwargs
    drops = "dropout" in op.name and kwargs.get("training", True) and 0 < kwargs.get("p", 0.5) < 1
    return RANDOM.search(op.name) or drops or kwargs.get("dropout_p")


def is_refusal(op, error):
    refusable = ["memory_format", *UNSUPPORTED.get(op.name, ())]
    return any(re.search(rf"\b{name}\b", str(error)) for name in refusable)


def run(op, sample, reversed_layout, device):
    """Compare one sample's values and gradients. Return False if we refuse it, as documented."""
    args, kwargs = fresh_arguments(sample, reversed_layout)
    made = {}
    our_args, our_kwargs = translate((args, kwargs), made, reversed_layout, device)
    try:
        expected = op(*args, **kwargs)
    except RuntimeError:
        assert reversed_layout
        assert op.name in ("view", "view_as")  # These need contiguous memory.
        with pytest.raises(RuntimeError, match="not contiguous"):
            ours(op)(*our_args, **our_kwargs)
        return True
    try:
        actual = ours(op)(*our_args, **our_kwargs)
    except (TypeError, NotImplementedError) as error:
        if is_refusal(op, error):
            return False
        raise
    if not isinstance(expected, torch.Tensor | tuple | list):
        assert (type(actual), actual) == (type(expected), expected)
        return True

    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    random, roots, seeds = np.random.default_rng(0), [], []
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, str(got.dtype)[5:]) == (want.shape, str(want.dtype)[6:])
        assert got.device.type == device or not made
        if is_random(op, sample):
            return True
        assert_same(got, want)
        assert got.requires_grad == want.requires_grad
        assert got.is_contiguous() or not want.is_contiguous()  # or `view` would fail on it
        if want.requires_grad:
            roots.append((got, want))
            seeds.append(np.asarray(random.standard_normal(got.shape), got.numpy(force=True).dtype))
    for side, fw in enumerate((impl, torch) if roots else ()):
        given = [fw.tensor(each, device=(device, "cpu")[side]) for each in seeds]
        fw.autograd.backward([each[side] for each in roots], given)
    for want, got in made.items():
        assert_same(got, want)  # inputs change in the same way, or not at all
        if want.grad is not None or got.grad is not None:
            assert_same(
                impl.zeros_like(got) if got.grad is None else got.grad,
                torch.zeros_like(want) if want.grad is None else want.grad,
            )
    return True


def samples_of(op, dtype, requires_grad):
    """Yield the op's samples. `op.sample_inputs` is slow, because it inspects the stack."""
    torch.default_generator.manual_seed(0)
    samples = op.sample_inputs_func(op, "cpu", dtype, requires_grad)
    for sample in itertools.islice(samples, 0, None, THINNED.get(op.name, 1)):
        for name, default in (("memory_format", torch.preserve_format), ("layout", torch.strided)):
            if sample.kwargs.get(name) is default:
                del sample.kwargs[name]  # We would refuse even the default.
        yield sample


@functools.cache
def outcomes(name, dtype, device, reversed_layout=False):
    """Compare all of an op's samples, and return for each whether it ran or was refused."""
    op, ran = OPS[name], []
    differentiable = op.supports_autograd and dtype in (torch.float32, torch.float64)
    with warnings.catch_warnings(action="ignore"):
        stride = THINNED_COLUMN_MAJOR.get(op.name, 1) if reversed_layout else 1
        for sample in itertools.islice(samples_of(op, dtype, differentiable), 0, None, stride):
            try:
                ran.append(run(op, sample, reversed_layout, device))
            except Exception as error:
                error.add_note(sample.summary())
                raise
    return ran


def assert_compared(name, ran):
    """Require that a sample was compared. `ran` is False for each sample that we refused."""
    assert ran, f"{name} has no samples"
    if name in WHOLLY_REFUSED:
        assert not any(ran), f"{name} is no longer wholly refused"
    else:
        assert any(ran), f"every sample of {name} was refused"


@cases(torch.float32)
def test_values_and_gradients_match(name, dtype, device):
    assert_compared(name, outcomes(name, dtype, device))


# torch's own nll_loss cannot run backward on such memory.
@cases(torch.float64, names=[name for name in OPS if "nll_loss" not in name])
def test_column_major_memory_matches(name, dtype, device):
    assert_compared(name, outcomes(name, dtype, device, reversed_layout=True))


# Layers take only floating point, and torch leaves the order of ties open.
@cases(
    torch.bool,
    torch.uint8,
    torch.int32,
    names=[n for n in OPS if not re.search("nn_|sort|topk", n)],
)
def test_integers_and_bools_match(name, dtype, device):
    assert_compared(name, outcomes(name, dtype, device))


@cases(
    torch.float16, names=["to", "cat", "__getitem__", "add", "mul", "div_no_rounding_mode", "mean"]
)
def test_float16_is_stored_and_computed_with_as_in_torch(name, dtype, device):
    assert_compared(name, outcomes(name, dtype, device))


def with_gradients(function, *args, **kwargs):
    """Call `function`, and return its results and its inputs' gradients for random seeds."""
    results = list(pytree.leaves(function(*args, **kwargs)))
    roots = [each for each in results if getattr(each, "requires_grad", False)]
    inputs = [x for x in pytree.leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    seeds = [impl.rand_like(each) for each in roots]
    grads = impl.autograd.grad(roots, inputs, seeds, allow_unused=True) if roots and inputs else ()
    return [each.detach() if impl.is_tensor(each) else each for each in results], grads


@cases(torch.float32)
def test_a_replay_on_other_values_gives_the_eager_bits(name, dtype, device):
    op, function = OPS[name], ours(OPS[name])
    ran = outcomes(name, dtype, device)
    assert_compared(name, ran)
    samples = list(itertools.compress(samples_of(op, dtype, op.supports_autograd), ran))
    for sample in samples[:: -max(1, len(samples) // REPLAYED)]:
        made = {}
        args, kwargs = translate(fresh_arguments(sample, False), made, False, device)
        step = impl.compile(functools.partial(with_gradients, function))
        with warnings.catch_warnings(action="ignore"):
            step(*args, **kwargs)
        for each in made.values():
            each.data.copy_(each.detach().flip(list(range(each.ndim))))
        results = []
        for run in (step, step.__wrapped__):
            impl.manual_seed(0)
            results.append(bits(run(*args, **kwargs)))
        assert results[0] == results[1]
        assert step.replays or step.reason == "it reads a tensor's value"


def test_an_op_that_refuses_every_sample_fails(monkeypatch):
    def refuse(*args, **kwargs):
        raise TypeError("memory_format is not supported")

    monkeypatch.setattr(impl, "cos", refuse)
    monkeypatch.setitem(globals(), "outcomes", outcomes.__wrapped__)  # Bypass the cache.
    for test in (
        test_values_and_gradients_match,
        test_column_major_memory_matches,
        test_integers_and_bools_match,
        test_float16_is_stored_and_computed_with_as_in_torch,
        test_a_replay_on_other_values_gives_the_eager_bits,
    ):
        with pytest.raises(AssertionError, match="every sample of cos was refused"):
            test("cos", torch.float32, "cpu")


def test_nearly_all_samples_run_and_the_docs_name_the_rest():
    required = [n for n, op in OPS.items() if op.name.removeprefix("nn.functional.") in REQUIRED]
    assert len({OPS[name].name for name in required}) == len(REQUIRED)
    dtypes = {name: torch.int32 if name == "bincount" else torch.float32 for name in required}
    ran = [each for name in required for each in outcomes(name, dtypes[name], "cpu")]
    assert len(ran) > 2100
    assert sum(ran) > 0.99 * len(ran)
    manual = (Path(__file__).parents[2] / "docs" / "framework.md").read_text()
    for name, arguments in UNSUPPORTED.items():
        rows = [row for row in manual.splitlines() if f"`{name.rpartition('.')[2]}`" in row]
        assert any(all(argument in row for argument in arguments) for row in rows), name
