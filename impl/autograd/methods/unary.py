"""Element-wise functions of one tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from impl import dtypes
from impl.autograd import tensor as core
from impl.autograd.methods.operands import array_of, elementwise
from impl.ops import activations, unary

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def positive(input: Tensor) -> Tensor:
    return input


def neg(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool_:
        raise RuntimeError("neg does not take bools. Use ~mask to invert one.")
    return elementwise(unary.neg, input)


def abs(input: Tensor) -> Tensor:
    return elementwise(unary.absolute, input)


def square(input: Tensor) -> Tensor:
    return input**2


def reciprocal(input: Tensor) -> Tensor:
    return elementwise(unary.reciprocal, input, floating=True)


def exp(input: Tensor) -> Tensor:
    return elementwise(unary.exp, input, floating=True)


def log(input: Tensor) -> Tensor:
    return elementwise(unary.log, input, floating=True)


def log1p(input: Tensor) -> Tensor:
    return elementwise(unary.log1p, input, floating=True)


def sqrt(input: Tensor) -> Tensor:
    return elementwise(unary.sqrt, input, floating=True)


def rsqrt(input: Tensor) -> Tensor:
    return elementwise(unary.rsqrt, input, floating=True)


def sin(input: Tensor) -> Tensor:
    return elementwise(unary.sin, input, floating=True)


def cos(input: Tensor) -> Tensor:
    return elementwise(unary.cos, input, floating=True)


def erf(input: Tensor) -> Tensor:
    return elementwise(unary.erf, input, floating=True)


def tanh(input: Tensor) -> Tensor:
    return elementwise(activations.tanh, input, floating=True)


def sigmoid(input: Tensor) -> Tensor:
    return elementwise(activations.sigmoid, input, floating=True)


def relu(input: Tensor) -> Tensor:
    if array_of(input, "relu").dtype.char in "fd":  # the usual case needs no type rules
        return core.apply(activations.relu, input)
    return elementwise(activations.relu, input)


def sign(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool_:
        return input.clone()
    return elementwise(unary.stepwise, input, args=(unary.sign_of,))


def floor(input: Tensor) -> Tensor:
    return _rounded(input, np.floor)


def ceil(input: Tensor) -> Tensor:
    return _rounded(input, np.ceil)


def round(input: Tensor) -> Tensor:
    return _rounded(input, np.rint)


def _rounded(input: Tensor, how: Any) -> Tensor:
    if not input.is_floating_point():
        return input.clone()
    return elementwise(unary.stepwise, input, args=(how,))
