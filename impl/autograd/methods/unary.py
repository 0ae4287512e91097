"""Element-wise functions of one tensor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from impl import dtypes
from impl.autograd import tensor as core
from impl.autograd.methods.operands import array_of, elementwise
from impl.ops import activations, unary

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def positive(input: Tensor) -> Tensor:
    """Return the tensor itself, for `+tensor`."""
    return input


def neg(input: Tensor) -> Tensor:
    """Return `-input`. Bools are refused: invert a mask with `~`."""
    if input.dtype is dtypes.bool_:
        raise RuntimeError("neg does not take bools. Use ~mask to invert one.")
    return elementwise(unary.neg, input)


def abs(input: Tensor) -> Tensor:
    """Return the absolute value of each element."""
    return elementwise(unary.absolute, input)


def square(input: Tensor) -> Tensor:
    """Return the square of each element."""
    return input**2


def reciprocal(input: Tensor) -> Tensor:
    """Return `1 / input` for each element. Integers give float32."""
    return elementwise(unary.reciprocal, input, floating=True)


def exp(input: Tensor) -> Tensor:
    """Return e raised to each element. Integers give float32."""
    return elementwise(unary.exp, input, floating=True)


def log(input: Tensor) -> Tensor:
    """Return the natural logarithm of each element: `-inf` for 0, and NaN for a negative one."""
    return elementwise(unary.log, input, floating=True)


def log2(input: Tensor) -> Tensor:
    """Return the logarithm to base 2 of each element. Integers give float32.

    Examples:
        >>> impl.tensor([1, 8, 1024]).log2()
        tensor([ 0.,  3., 10.])
    """
    return elementwise(unary.log2, input, floating=True)


def log10(input: Tensor) -> Tensor:
    """Return the logarithm to base 10 of each element. Integers give float32.

    Examples:
        >>> impl.tensor([1, 10, 100]).log10()
        tensor([0., 1., 2.])
    """
    return elementwise(unary.log10, input, floating=True)


def log1p(input: Tensor) -> Tensor:
    """Return `log(1 + input)` for each element, accurately even where it is tiny."""
    return elementwise(unary.log1p, input, floating=True)


def sqrt(input: Tensor) -> Tensor:
    """Return the square root of each element, or NaN for a negative one."""
    return elementwise(unary.sqrt, input, floating=True)


def rsqrt(input: Tensor) -> Tensor:
    """Return `1 / sqrt(input)` for each element."""
    return elementwise(unary.rsqrt, input, floating=True)


def sin(input: Tensor) -> Tensor:
    """Return the sine of each element, which is an angle in radians."""
    return elementwise(unary.sin, input, floating=True)


def cos(input: Tensor) -> Tensor:
    """Return the cosine of each element, which is an angle in radians."""
    return elementwise(unary.cos, input, floating=True)


def erf(input: Tensor) -> Tensor:
    """Return the Gauss error function of each element, which lies between -1 and 1."""
    return elementwise(unary.erf, input, floating=True)


def tanh(input: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element, which lies between -1 and 1."""
    return elementwise(activations.tanh, input, floating=True)


def sigmoid(input: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-input))` for each element, which lies between 0 and 1."""
    return elementwise(activations.sigmoid, input, floating=True)


def relu(input: Tensor) -> Tensor:
    """Return a copy of `input` with its negative elements set to zero."""
    if array_of(input, "relu").dtype.char in "fd":  # the usual case needs no type rules
        return core.apply(activations.relu, input)
    return elementwise(activations.relu, input)


def sign(input: Tensor) -> Tensor:
    """Return -1, 0 or 1 for the sign of each element, in the same dtype. NaN gives 0."""
    if input.dtype is dtypes.bool_:
        return input.clone()
    return elementwise(unary.stepwise, input, args=(unary.sign_of,))


def floor(input: Tensor) -> Tensor:
    """Round each element down to an integer, and keep the dtype. The gradient is zero."""
    return _rounded(input, np.floor)


def ceil(input: Tensor) -> Tensor:
    """Round each element up to an integer, and keep the dtype. The gradient is zero."""
    return _rounded(input, np.ceil)


def round(input: Tensor) -> Tensor:
    """Round each element to the nearest integer, with halves to the even one, and keep the dtype.

    The gradient is zero. torch's `decimals` is not supported.
    """
    return _rounded(input, np.rint)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Return a copy of `input` with numbers in place of its NaNs and infinities.

    By default, NaN becomes 0, and an infinity becomes the dtype's finite number that is nearest to
    it. The replaced elements get a gradient of 0.

    Examples:
        >>> impl.tensor([impl.nan, impl.inf, -impl.inf, 2.0]).nan_to_num(posinf=9, neginf=-9)
        tensor([ 0.,  9., -9.,  2.])
    """
    if not dtypes.is_float(array_of(input, "nan_to_num").dtype):
        return input.clone()
    limits = dtypes.finfo(input.dtype)
    result = input.where(~input.isnan(), 0 if nan is None else nan)
    result = result.where(input != math.inf, limits.max if posinf is None else posinf)
    return result.where(input != -math.inf, limits.min if neginf is None else neginf)


def _rounded(input: Tensor, how: Any) -> Tensor:
    """Round a floating-point tensor with the NumPy function `how`. Any other is only cloned."""
    if not input.is_floating_point():
        return input.clone()
    return elementwise(unary.stepwise, input, args=(how,))
