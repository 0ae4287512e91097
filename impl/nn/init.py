"""Functions that fill a tensor with initial weights, with the names of `torch.nn.init`.

Each changes its tensor in place, unseen by autograd, and returns it. The random ones draw from
`generator` if it is given, and otherwise from this thread's default generator. A seed gives other
numbers than it does in torch.

For a weight of shape `(outputs, inputs, *kernel)`, `fan_in` is `inputs * prod(kernel)` and
`fan_out` is `outputs * prod(kernel)`.
"""

import math
import warnings
from collections.abc import Callable
from statistics import NormalDist
from typing import ParamSpec

import numpy as np

from impl.autograd.mode import no_grad
from impl.autograd.tensor import Tensor
from impl.creation import eye as identity, from_numpy, rand, randn
from impl.dtypes import float64
from impl.ops.sampling import Source

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

P = ParamSpec("P")

_GAINS = {"linear": 1, "conv2d": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor for initial weights that makes up for an activation's loss of variance.

    Args:
        nonlinearity: `"linear"`, `"conv2d"` or `"sigmoid"` for a gain of 1, `"tanh"` for 5/3,
            `"relu"` for `sqrt(2)`, `"selu"` for 3/4, or `"leaky_relu"` for
            `sqrt(2 / (1 + param**2))`.
        param: The negative slope of `"leaky_relu"`, 0.01 by default.

    Examples:
        >>> round(nn.init.calculate_gain("relu"), 3)
        1.414
    """
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"no gain is known for {nonlinearity!r}: give {', '.join(_GAINS)}, leaky_relu"
        )
    return _GAINS[nonlinearity]


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill `tensor` with the number `val`, and return it.

    Examples:
        >>> nn.init.constant_(nn.Linear(3, 2).bias, 0.5).tolist()
        [0.5, 0.5]
    """
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with zeros, and return it."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill `tensor` with ones, and return it."""
    return constant_(tensor, 1)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Fill the matrix `tensor` with ones on its diagonal and zeros elsewhere, and return it."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, not shape {tensor.shape}")
    return tensor.copy_(identity(*tensor.shape))


@no_grad()
def uniform_(tensor: Tensor, a: float = 0, b: float = 1, generator: Source = None) -> Tensor:
    """Fill `tensor` with uniform draws between `a` and `b`, and return it."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0, std: float = 1, generator: Source = None) -> Tensor:
    """Fill `tensor` with normal draws of the given mean and standard deviation, and return it."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0,
    std: float = 1,
    a: float = -2,
    b: float = 2,
    generator: Source = None,
) -> Tensor:
    """Fill `tensor` with normal draws that are restricted to lie from `a` to `b`, and return it.

    `mean` and `std` describe the distribution before it is cut. `a` and `b` are values, and not
    multiples of `std`.
    """
    uncut = NormalDist(mean, std)
    low, high = uncut.cdf(a), uncut.cdf(b)
    quantiles = rand(tensor.shape, dtype=float64, generator=generator) * (high - low) + low
    inside = quantiles.clamp(2**-53, 1 - 2**-53).numpy()  # The inverse is infinite at 0 and 1.
    return tensor.copy_(from_numpy(np.vectorize(uncut.inv_cdf, "d")(inside)).clamp(a, b))


def xavier_uniform_(tensor: Tensor, gain: float = 1, generator: Source = None) -> Tensor:
    """Fill `tensor` with uniform draws scaled by both fans (Glorot's method), and return it.

        bound = gain * sqrt(6 / (fan_in + fan_out))

    Args:
        tensor: A weight of two dimensions or more. It is filled from `-bound` to `bound`.
        gain: A factor for the bound, as `calculate_gain` gives it.
        generator: The generator to draw from, if not the default one.

    Examples:
        >>> weight = nn.init.xavier_uniform_(impl.empty(8, 16))
        >>> weight.abs().max().item() <= 0.5
        True
    """
    bound = gain * math.sqrt(6 / max(1, sum(_fans(tensor).values())))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1, generator: Source = None) -> Tensor:
    """Fill `tensor` with normal draws scaled by both fans (Glorot's method), and return it.

        std = gain * sqrt(2 / (fan_in + fan_out))

    The mean is 0. The arguments are those of `xavier_uniform_`.
    """
    return normal_(tensor, 0, gain * math.sqrt(2 / max(1, sum(_fans(tensor).values()))), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Source = None,
) -> Tensor:
    """Fill `tensor` with uniform draws scaled for a rectifier (He's method), and return it.

        bound = calculate_gain(nonlinearity, a) * sqrt(3 / fan)

    Args:
        tensor: A weight of two dimensions or more. It is filled from `-bound` to `bound`.
        a: The negative slope, if `nonlinearity` is `"leaky_relu"`.
        mode: Which fan to use. `"fan_in"` keeps the variance of activations from layer to layer,
            and `"fan_out"` keeps that of gradients.
        nonlinearity: The name of the activation that follows the layer.
        generator: The generator to draw from, if not the default one.

    Examples:
        >>> weight = nn.init.kaiming_uniform_(impl.empty(8, 24), nonlinearity="relu")
        >>> weight.abs().max().item() <= 0.5
        True
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Source = None,
) -> Tensor:
    """Fill `tensor` with normal draws scaled for a rectifier (He's method), and return it.

        std = calculate_gain(nonlinearity, a) / sqrt(fan)

    The mean is 0. The arguments are those of `kaiming_uniform_`.
    """
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Source = None) -> Tensor:
    """Fill `tensor` with a random orthogonal matrix times `gain`, and return it.

    The dimensions after the first count as one. The rows are orthonormal if they are fewer than the
    columns, and otherwise the columns are.
    """
    rows, columns = len(tensor), _fans(tensor)["fan_in"]
    tall = randn(max(rows, columns), min(rows, columns), dtype=float64, generator=generator)
    q, r = np.linalg.qr(tall.numpy())
    q *= np.sign(r.diagonal()) * gain  # Fixing QR's signs makes all such matrices equally likely.
    return tensor.copy_(from_numpy(q.T if rows < columns else q).reshape(tensor.shape))


def reset_affine(weight: Tensor, bias: Tensor | None) -> None:
    """Initialise a `Linear` or a convolution: both are uniform within `1 / sqrt(fan_in)`."""
    fan_in = _fans(weight)["fan_in"]
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    uniform_(weight, -bound, bound)
    if bias is not None:
        uniform_(bias, -bound, bound)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    """Return the standard deviation of He's method: the gain over the root of the chosen fan."""
    if mode not in (fans := _fans(tensor)):
        raise ValueError(f"mode is 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(1, fans[mode]))


def _fans(tensor: Tensor) -> dict[str, int]:
    """Return a weight's `fan_in` and `fan_out`, by name."""
    if tensor.ndim < 2:
        raise ValueError(f"this needs a weight of two dimensions or more, not {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _deprecated(present: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Return a function that warns as torch's older spelling does, and then calls `present`."""
    name = present.__name__.removesuffix("_")

    def fill(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        warnings.warn(f"nn.init.{name} is deprecated. Use {name}_.", FutureWarning, stacklevel=2)
        return present(*args, **kwargs)

    fill.__name__ = fill.__qualname__ = name
    fill.__doc__ = f"Call `{name}_`, with a `FutureWarning`."
    return fill


constant = _deprecated(constant_)
eye = _deprecated(eye_)
kaiming_normal = _deprecated(kaiming_normal_)
kaiming_uniform = _deprecated(kaiming_uniform_)
normal = _deprecated(normal_)
orthogonal = _deprecated(orthogonal_)
uniform = _deprecated(uniform_)
xavier_normal = _deprecated(xavier_normal_)
xavier_uniform = _deprecated(xavier_uniform_)
