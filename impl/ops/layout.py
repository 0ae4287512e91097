"""Ops that rearrange or select elements."""

from typing import Any

import numpy as np

from impl.backend import Array
from impl.ops.op import Shape, op


@op()
def clone(a: Array) -> Array:
    return a.copy()


@clone.gradient("a")
def _(grad: Array) -> Array:
    return grad


@op(may_be_view=True)
def reshape(a: Array, shape: Shape, copy: bool | None) -> Array:
    return a.reshape(shape, copy=copy)


@reshape.gradient("a")
def _(grad: Array, a_shape: Shape) -> Array:
    return grad.reshape(a_shape)


@op(may_be_view=True)
def transpose(a: Array, dim0: int, dim1: int) -> Array:
    return a.swapaxes(dim0, dim1)


@transpose.gradient("a")
def _(grad: Array, dim0: int, dim1: int) -> Array:
    return grad.swapaxes(dim0, dim1)


@op(may_be_view=True)
def select(a: Array, key: tuple[Any, ...]) -> Array:
    """Basic indexing. `key` holds an Ellipsis, which makes even one element a view."""
    return a[key]


@select.gradient("a")
def _(grad: Array, a_shape: Shape, key: tuple[Any, ...]) -> Array:
    whole = np.zeros_like(grad, shape=a_shape)
    whole[key] = grad
    return whole


@op()
def take(a: Array, rows: Array, out: Array | None = None) -> Array:
    return a.take(rows, 0, out)


@take.gradient("a")
def _(grad: Array, a_shape: Shape, rows: Array) -> Array:
    whole = np.zeros_like(grad, shape=a_shape)
    np.add.at(whole, rows, grad)
    return whole
