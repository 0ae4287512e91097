"""Matrix products."""

import math

import numpy as np

from impl import backend
from impl.backend import Array
from impl.ops.op import op


@op()
def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    """Both operands have two dimensions or more."""
    return np.matmul(a, b, out, order="C")


@matmul.gradient("a")
def _(grad: Array, b: Array) -> Array:
    return grad @ b.swapaxes(-1, -2)


@matmul.gradient("b")
def _(grad: Array, a: Array) -> Array:
    return a.swapaxes(-1, -2) @ grad


@op()
def linear(x: Array, weight: Array, bias: Array | None, out: Array | None = None) -> Array:
    """x (..., in), weight (out, in), bias (out,)."""
    out = _times(x, weight.T, out)
    if bias is not None:
        backend.of(out).add_to_rows(_rows(out), bias)
    return out


@linear.gradient("x")
def _(grad: Array, weight: Array, out: Array | None = None) -> Array:
    return _times(grad, weight, out)


@linear.gradient("weight")
def _(grad: Array, x: Array, out: Array | None = None) -> Array:
    return np.matmul(_rows(grad).T, _rows(x), out)


@linear.gradient("bias")
def _(grad: Array, out: Array | None = None) -> Array:
    return backend.of(grad).sum_rows(_rows(grad), out)


def _times(a: Array, matrix: Array, out: Array | None) -> Array:
    """One product for all the rows, by `dot`, which starts faster than `matmul`."""
    if a.ndim == 2:
        return a.dot(matrix, out)
    out = (
        np.empty_like(a, shape=(*a.shape[:-1], matrix.shape[1]), order="C") if out is None else out
    )
    _rows(a).dot(matrix, _rows(out))
    return out


def _rows(a: Array) -> Array:
    return a if a.ndim == 2 else a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
