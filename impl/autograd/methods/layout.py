"""Shapes, views and indexing."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from impl.autograd import tensor as core
from impl.autograd.shapes import Sizes, as_shape, position
from impl.ops import layout

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def clone(input: Tensor) -> Tensor:
    return core.apply(layout.clone, input)


def reshape(input: Tensor, *shape: Sizes) -> Tensor:
    return _reshape(input, as_shape(shape), None)


def view(input: Tensor, *shape: Sizes) -> Tensor:
    return _reshape(input, as_shape(shape), False)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input.shape
    start, stop = position(start_dim, len(shape)), position(end_dim, len(shape)) + 1
    if start >= stop:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    flat = (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])
    return input if flat == shape else core.apply(layout.reshape, input, flat, None)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    dim0, dim1 = position(dim0, input.ndim), position(dim1, input.ndim)
    return input[...] if dim0 == dim1 else core.apply(layout.transpose, input, dim0, dim1)


def reverse_dims(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"T is for matrices, not shape {input.shape}. Use transpose.")
    return transpose(input, 0, -1)


def getitem(input: Tensor, key: Any) -> Tensor:
    if isinstance(key, core.Tensor) and key._array.dtype.kind == "i":
        if key._array.ndim:
            return core.apply(layout.take, input, key)
        key = key.item()
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, slice):
            if part.step is not None and part.step <= 0:
                raise ValueError("a slice's step must be greater than zero")
        elif not (part is None or part is ... or type(part) is int or isinstance(part, np.integer)):
            raise NotImplementedError(
                f"indexing with this {type(part).__name__} is not supported. Use integers, slices, "
                "None and ..., or one integer tensor on its own."
            )
    return core.apply(layout.select, input, parts if ... in parts else (*parts, ...))


def _reshape(input: Tensor, shape: tuple[int, ...], copy: bool | None) -> Tensor:
    if shape and min(shape) < -1:
        raise RuntimeError(f"{shape} is not a shape. Only -1 stands for a size to be inferred.")
    try:
        return core.apply(layout.reshape, input, shape, copy)
    except ValueError as error:
        raise RuntimeError(f"shape {input.shape} cannot become {shape}: {error}") from None
