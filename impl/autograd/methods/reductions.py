"""Reductions over some dimensions or all of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from impl import dtypes
from impl.autograd import tensor as core
from impl.autograd.shapes import position
from impl.ops import reductions

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor

Dims = int | Sequence[int] | None


def total(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if not input.dtype.is_floating_point:
        input = input.to(dtypes.int64)
    return core.apply(reductions.total, input, _positions(dim, input.ndim), keepdim)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"mean needs floating point, got {input.dtype}. Use to(impl.float32).")
    return core.apply(reductions.mean, input, _positions(dim, input.ndim), keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    axis = None if dim is None else position(dim, input.ndim)
    return core.apply(reductions.argmax, input, axis, keepdim)


def _positions(dim: Dims, ndim: int) -> tuple[int, ...]:
    named = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    dims = tuple(position(each, ndim) for each in named)
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dimension appears twice in {dim}")
    return dims if dims and ndim else tuple(range(ndim))
