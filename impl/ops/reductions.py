"""Ops that reduce dimensions. `dims` holds distinct, non-negative dimensions."""

import math

import numpy as np

from impl.backend import Array
from impl.ops.op import Shape, op


@op()
def total(a: Array, dims: Shape, keepdim: bool) -> Array:
    return _sum(a, dims, keepdim)


@total.gradient("a")
def _spread(grad: Array, a_shape: Shape, dims: Shape) -> Array:
    kept = [1 if dim in dims else size for dim, size in enumerate(a_shape)]
    return np.broadcast_to(grad.reshape(kept), a_shape)


@op()
def mean(a: Array, dims: Shape, keepdim: bool) -> Array:
    return _sum(a, dims, keepdim) / math.prod(a.shape[dim] for dim in dims)


@mean.gradient("a")
def _(grad: Array, a_shape: Shape, dims: Shape) -> Array:
    return _spread(grad / math.prod(a_shape[dim] for dim in dims), a_shape, dims)


@op()
def argmax(a: Array, dim: int | None, keepdim: bool) -> Array:
    return np.argmax(a, dim, keepdims=keepdim)


def sum_to_shape(a: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`."""
    added = a.ndim - len(shape)
    stretched = [added + dim for dim, size in enumerate(shape) if size == 1]
    return _sum(a, (*range(added), *stretched), True).reshape(shape)


def _sum(a: Array, dims: Shape, keepdim: bool) -> Array:
    """NumPy adds along a leading dimension one by one, which float32 does not survive."""
    wide = np.float64 if a.dtype.kind == "f" else a.dtype
    return np.add.reduce(a, dims, wide, out=..., keepdims=keepdim).astype(a.dtype, copy=False)
