"""Ops that read or write the elements that arrays of integer indices select."""

import math
from typing import Any

import numpy as np

from impl import backend
from impl.backend import Array
from impl.backend.dispatch import pure
from impl.backend.faults import Fault
from impl.backend.memory import as_contiguous, device_of, moved, on_host
from impl.ops.op import Shape, op, without_gradient
from impl.ops.reductions import product_of_others

_COMBINERS = {"prod": np.multiply, "amax": np.maximum, "amin": np.minimum}
_TOO_FEW = Fault(
    RuntimeError, "masked_scatter: the mask takes {value} elements, but source has {last}"
)


@op()
def take(a: Array, rows: Array, out: Array | None = None) -> Array:
    """Return `a[rows]`: the entries of the first dimension that an integer array selects."""
    return backend.of(a).take(a, rows, out)


@take.gradient("a")
def _sum_by_row(grad: Array, a_shape: Shape, rows: Array) -> Array:
    """Return zeros of `a_shape`, with each row of `grad` added to the row that it was read from."""
    table = np.zeros_like(grad, shape=(a_shape[0], math.prod(a_shape[1:])), order="C")
    values = as_contiguous(grad).reshape(rows.size, table.shape[1])
    backend.of(grad).add_rows_at(table, rows.ravel(), values)
    return table.reshape(a_shape)


@op()
def embedding(table: Array, rows: Array, padding_row: int | None) -> Array:
    """Return `table[rows]`. Negative indices are refused, and `padding_row` gets no gradient."""
    require_within(rows, len(table), "embedding: index")
    return backend.of(table).take(table, rows, None)


@embedding.gradient("table")
def _(grad: Array, table_shape: Shape, rows: Array, padding_row: int | None) -> Array:
    table = _sum_by_row(grad, table_shape, rows)
    if padding_row is not None:
        table[padding_row] = 0
    return table


@op()
def index(a: Array, dims: Shape, *indices: Array) -> Array:
    """Index `a` with one integer array for each of `dims`, as NumPy's advanced indexing does."""
    return as_contiguous(a[_checked_key(a, dims, indices)])


@index.gradient("a")
def _(grad: Array, a_shape: Shape, dims: Shape, *indices: Array) -> Array:
    full = np.zeros_like(grad, shape=a_shape, order="C")
    put_into(full, grad, True, dims, *indices)
    return full


@op()
def put(a: Array, values: Array, accumulate: bool, dims: Shape, *indices: Array) -> Array:
    """Return a copy of `a` with `values` written at the indices, or added there if `accumulate`."""
    result = a.copy()
    put_into(result, values, accumulate, dims, *indices)
    return result


@put.gradient("a")
def _(grad: Array, accumulate: bool, dims: Shape, *indices: Array) -> Array:
    return grad if accumulate else put.forward(grad, 0, False, dims, *indices)


@put.gradient("values")
def _(grad: Array, dims: Shape, *indices: Array) -> Array:
    return grad[key_of(dims, indices)]


@op()
def put_reduced(a: Array, values: Array, how: str, include_self: bool, *indices: Array) -> Array:
    """Return a copy of `a` with `values` combined at the indices, as "prod", "amax" or "amin".

    There is one index for each dimension. CuPy lacks most of these, so the host computes them.
    """
    key, terms = tuple(map(on_host, indices)), on_host(values)
    result = on_host(a).copy()
    if not include_self:  # An extreme may start from any of its values.
        result[key] = 1 if how == "prod" else terms
    _COMBINERS[how].at(result, key, terms)
    return moved(result, device_of(a))


@put_reduced.gradient("a", "values")
def _(
    grad: Array,
    a: Array,
    values: Array,
    result: Array,
    how: str,
    include_self: bool,
    *indices: Array,
) -> tuple[Array, Array]:
    """Give a factor the product of the others, and divide an extreme's gradient among its ties."""
    dims = tuple(range(a.ndim))

    def count(in_a: Array, in_values: Array) -> Array:
        """Count at each position how many of the values that meet there are marked."""
        return put.forward(in_a.astype(a.dtype), in_values.astype(a.dtype), True, dims, *indices)

    if how == "prod":
        own = a if include_self else put.forward(a, 1, False, dims, *indices)
        factors = np.where(own == 0, 1, own), np.where(values == 0, 1, values)
        rest = put_reduced.forward(*factors, how, True, *indices)
        zeros = count(own == 0, values == 0)
        to_a = grad * product_of_others(own, rest, zeros)
        to_values = grad[indices] * product_of_others(values, rest[indices], zeros[indices])
    else:  # As in torch, an element of `a` counts as a tie even without `include_self`.
        ties = a == result, values == result[indices]
        share = grad / count(*ties)
        to_a, to_values = ties[0] * share, ties[1] * share[indices]
    to_a = to_a if include_self else put.forward(to_a, 0, False, dims, *indices)
    return as_contiguous(to_a), as_contiguous(to_values)


def put_into(a: Array, values: Array, accumulate: bool, dims: Shape, *indices: Array) -> None:
    """Write `values` into `a` in place, where `indices[i]` indexes dimension `dims[i]`.

    With `accumulate`, add them instead.
    """
    if accumulate:
        backend.of(a).add_at(a, _checked_key(a, dims, indices), values)
    else:
        a[_checked_key(a, dims, indices)] = values


def _checked_key(a: Array, dims: Shape, indices: tuple[Array, ...]) -> tuple[Any, ...]:
    """Check that the indices lie within `a`, and return `key_of(dims, indices)`."""
    backend.of(a).require_indices([a.shape[dim] for dim in dims], indices)
    return key_of(dims, indices)


def key_of(dims: Shape, indices: tuple[Array, ...]) -> tuple[Any, ...]:
    """Return the NumPy index that has `indices` at `dims`, and `:` at the dimensions between."""
    by_dim = dict(zip(dims, indices, strict=True))
    return tuple(by_dim.get(dim, slice(None)) for dim in range(dims[-1] + 1))


@pure
def require_within(indices: Array, size: int, role: str) -> None:
    """Raise an `IndexError` that names `role`, unless all indices are from 0 to `size - 1`.

    This is for the ops in which, as in torch, a negative index does not count from the end. On a
    GPU the error is raised later, when values are next read.
    """
    fault = Fault(IndexError, role + " {value} is out of bounds: expected 0 to {last}")
    backend.of(indices).require_within(indices, 0, size - 1, fault)


@pure
def require_enough(needed: Array, available: int) -> None:
    """Raise the error of `masked_scatter` if its mask needs more elements than are available."""
    backend.of(needed).require_within(needed, 0, available, _TOO_FEW)


nonzero = without_gradient("nonzero", np.argwhere)
# The order of a matrix's columns. The last row decides first, and ties keep their order.
lexsort = without_gradient("lexsort", np.lexsort)
