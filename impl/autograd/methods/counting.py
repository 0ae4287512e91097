"""The functions that find a tensor's distinct values, and count how often each occurs.

The shapes of their results depend on the values, so a compiled step that calls one runs eagerly.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from impl import dtypes
from impl.autograd import tensor as core
from impl.autograd.methods.indexing import shape_depends_on
from impl.autograd.methods.joining import cat
from impl.autograd.methods.operands import array_of, as_non_view, cast, widened
from impl.autograd.shapes import resolve_dim
from impl.ops import indexing

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count how often each of 0, 1, 2 and so on occurs in a vector of integers.

    The result's length depends on the values, so a compiled step that calls this cannot be
    replayed. With a known length, `index_add` does the same and can be.

    Args:
        input: The integers, of which none is negative.
        weights: What each element adds in place of 1. The result is then float32 for float32
            weights, and float64 for any others. Unlike in torch, they get a gradient.
        minlength: The result's least length. It is longer if `input` has larger values.

    Examples:
        >>> impl.tensor([1, 3, 1]).bincount(minlength=5)
        tensor([0, 2, 0, 1, 0])
    """
    shape_depends_on(array := array_of(input, "bincount"))
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise RuntimeError(f"bincount takes a vector of integers, not {input.dtype} {input.shape}")
    if minlength < 0:
        raise RuntimeError(f"bincount: minlength must be 0 or more, got {minlength}")
    if weights is not None and array_of(weights, "bincount").shape != array.shape:
        raise RuntimeError(f"bincount: weights must have shape {input.shape}, got {weights.shape}")
    if not array.size:
        return input.new_zeros(minlength, dtype=dtypes.int64)
    if (lowest := int(input.min())) < 0:
        raise RuntimeError(f"bincount takes no negative values, got {lowest}")
    if weights is None:
        weights = input.new_ones(input.shape, dtype=dtypes.int64)
    elif weights.dtype is not dtypes.float32:
        weights = cast(weights, dtypes.float64)
    totals = input.new_zeros(max(int(input.max()) + 1, minlength), dtype=weights.dtype)
    return totals.index_add(0, input.long(), weights)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the distinct elements of `input` as a vector, or its distinct entries along `dim`.

    No NaN equals another. The result's shape depends on the values, so a compiled step that calls
    this cannot be replayed. Unlike in torch, a value passes its gradient to its first occurrence.

    Args:
        input: A tensor of any shape.
        sorted: Without effect, since the result is always in ascending order.
        return_inverse: Whether to return also the index in the result of each element or entry.
        return_counts: Whether to return also how often each of the result's values occurs.
        dim: The dimension whose entries, such as rows, are compared as wholes.

    Returns:
        The distinct values, or a tuple of those and what else was asked for.

    Examples:
        >>> impl.tensor([7, 3, 7]).unique(return_inverse=True, return_counts=True)
        (tensor([3, 7]), tensor([1, 0, 1]), tensor([1, 2]))
        >>> impl.tensor([[2, 1], [0, 5], [2, 1]]).unique(dim=0).tolist()
        [[0, 5], [2, 1]]
    """
    shape_depends_on(array_of(input, "unique"))
    if dim is None:
        first, inverse, counts = _distinct_rows(input.detach().reshape(input.numel(), 1))
        values, inverse = input.flatten()[first], as_non_view(inverse.view(input.shape))
    else:
        dim = resolve_dim(dim, input.ndim)
        others = [other for other in range(input.ndim) if other != dim]
        if not (input.ndim and (width := math.prod(input.shape[other] for other in others))):
            raise RuntimeError(f"unique: shape {input.shape} has nothing to compare along {dim}")
        rows = input.detach().permute(dim, *others).reshape(input.size(dim), width)
        first, inverse, counts = _distinct_rows(rows)
        values = input.index_select(dim, first)
    extras = [inverse] * bool(return_inverse) + [counts] * bool(return_counts)
    return (values, *extras) if extras else values


def _distinct_rows(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the distinct rows of a matrix, in ascending order.

    Return where each first occurs, which of them each of the matrix's rows is, and their counts.
    """
    order = core.apply(indexing.lexsort, widened(matrix).t().flip(0))
    rows = matrix[order]
    is_new = rows.new_ones(len(rows), dtype=dtypes.bool_)
    is_new[1:] = (rows[1:] != rows[:-1]).any(1)
    (starts,) = is_new.nonzero(as_tuple=True)
    inverse = order.scatter(0, order, is_new.cumsum(0) - 1)
    return order[starts], inverse, cat([starts, starts.new_full((1,), len(rows))])[1:] - starts
