"""Indexing by torch's rules, and the functions that gather and scatter by indices.

A key is applied in two stages. Its ints, slices, None and `...` come first, and give a view. Its
tensors, lists and masks, called fancy indices, then select from that view and give a copy. NumPy
differs: next to a fancy index, it treats the ints as fancy indices too.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np

from impl.autograd import tensor as core
from impl.autograd.methods import arithmetic, inplace
from impl.autograd.methods.layout import clone
from impl.autograd.methods.operands import (
    Operand,
    array_of,
    as_non_view,
    as_operand,
    as_type,
    common_shape,
    on_device,
    on_one_device,
    require_one_dtype,
    values_of,
)
from impl.autograd.shapes import broadcasts_to, numpy_names, resolve_dim
from impl.backend import Array, dispatch
from impl.backend.dispatch import observe, require_eager
from impl.ops import indexing, layout

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


class FancyIndex(NamedTuple):
    """One integer tensor for each of `dims`. An index on the CPU can be used on any device."""

    dims: tuple[int, ...]
    indices: list[Tensor]

    def read(self, input: Tensor) -> Tensor:
        """Return a copy of the elements of `input` that the indices select."""
        if self.dims == (0,):
            return core.apply(indexing.take, input, *self.indices_for(input))
        return core.apply(
            indexing.index.with_varargs(len(self.dims)), input, self.dims, *self.indices_for(input)
        )

    def written(self, input: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
        """Return a copy of `input` with `values` written at the indices, or added there."""
        op = indexing.put.with_varargs(len(self.dims))
        return core.apply(op, input, values, accumulate, self.dims, *self.indices_for(input))

    def indices_for(self, input: Tensor) -> list[Tensor]:
        """Return the indices, with those on the CPU moved to `input`'s device."""
        return [_index_for(input, index) for index in self.indices]


def getitem(input: Tensor, key: Any) -> Tensor:
    """Return `input[key]`: a view for ints and slices, and a copy for tensors, lists and masks."""
    if type(key) is core.Tensor and key._array.dtype.kind == "i" and key._array.ndim and input.ndim:
        return core.apply(indexing.take, input, _index_for(input, key))  # a fast path for batches
    view, fancy = _resolve(input, key)
    return fancy.read(view) if fancy.dims else view


def setitem(input: Tensor, key: Any, value: Operand) -> None:
    """Do `input[key] = value`, with `value` broadcast to the shape of `input[key]`."""
    view, fancy = _resolve(input, key)
    if isinstance(value, core.Tensor) and value.dtype != input.dtype and _is_index_put(key, value):
        require_one_dtype("an assignment by indices or a mask", input, value)
    values = as_type(value, input.dtype)
    shape = _indexed_shape(view, fancy)
    while values.ndim > len(shape) and len(values) == 1:
        values = values[0]
    if not broadcasts_to(values.shape, shape):
        raise RuntimeError(f"shape {values.shape} cannot be assigned to an index of shape {shape}")
    if not fancy.dims:
        view.copy_(values)
    elif inplace.is_recorded(view, values):
        inplace.store(view, fancy.written(view, values))
    else:  # no history is needed, so write directly and avoid a copy of the full tensor
        _, source, *indices = on_one_device("index", (view, values, *fancy.indices_for(view)))
        arrays = [index._array for index in indices]
        dispatch(
            indexing.put_into, inplace.begin_write(view), source._array, False, fancy.dims, *arrays
        )


@numpy_names
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return a copy of the entries of dimension `dim` that the integer vector `index` lists.

    Negative indices are refused.
    """
    dim = resolve_dim(dim, array_of(input, "index_select").ndim)
    if index.ndim > 1:
        raise IndexError(f"index_select takes a vector of indices, not shape {index.shape}")
    if not input.ndim:
        return as_non_view(index_select(input[None], 0, index).view(()))
    checked_index(index, input.size(dim), "index_select")
    return FancyIndex((dim,), [index.view(-1)]).read(input)


@numpy_names
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the elements of `input` that `index` picks along `dim`, in the shape of `index`.

    `index` is an integer tensor with as many dimensions as `input`, and no negative values. For a
    matrix and `dim=1`:

        result[i, j] = input[i, index[i, j]]

    Examples:
        Pick each row's score for its label:

        >>> scores = impl.tensor([[10, 11, 12], [20, 21, 22]])
        >>> labels = impl.tensor([2, 0])
        >>> scores.gather(1, labels[:, None])
        tensor([[12],
                [20]])
    """
    if not array_of(index, "gather").size:
        return input.flatten()[:0].view(index.shape).clone()
    if not (input.ndim and index.ndim):
        return as_non_view(gather(at_least_1d(input), dim, at_least_1d(index)).view(index.shape))
    return _index_along(input, dim, index, "gather").read(input)


def scatter(input: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """Return a copy of `input` with `src` written at the positions that `index` gives along `dim`.

    It is the reverse of `gather`. `src` is a number, or a tensor of `input`'s dtype that is at
    least as large as `index`. torch's `reduce` is not supported. For a matrix and `dim=1`:

        result[i, index[i, j]] = src[i, j]

    Examples:
        >>> labels = impl.tensor([2, 0])
        >>> impl.zeros(2, 3).scatter(1, labels[:, None], 1.0)
        tensor([[0., 0., 1.],
                [1., 0., 0.]])
    """
    return _scatter(input, dim, index, as_operand(src), accumulate=False)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Return a copy of `input` with `src` added at the positions that `index` gives along `dim`.

    It works as `scatter` does, but values for the same position add up, and `src` must be a tensor.

    Examples:
        >>> impl.zeros(3).scatter_add(0, impl.tensor([0, 2, 0]), impl.tensor([1.0, 2.0, 4.0]))
        tensor([5., 0., 2.])
    """
    array_of(src, "scatter_add")
    return _scatter(input, dim, index, src, accumulate=True)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Return the indices of the non-zero elements, as a matrix with one row for each of them.

    With `as_tuple`, return one vector for each dimension, which can be used as an index. The shape
    depends on the values, so a compiled step that calls this cannot be replayed.
    """
    shape_depends_on(array_of(input, "nonzero"))
    coordinates = core.apply(indexing.nonzero, at_least_1d(input) if as_tuple else input)
    return tuple(map(clone, coordinates.unbind(1))) if as_tuple else coordinates.contiguous()


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Return a vector with the elements of `input` where the bool tensor `mask` is true.

    The two are broadcast. The result's length depends on the values, so a compiled step that calls
    this cannot be replayed.

    Examples:
        >>> impl.tensor([[1, 2], [3, 4]]).masked_select(impl.tensor([False, True]))
        tensor([2, 4])
    """
    arithmetic.require_mask(mask, "masked_select")
    shape = common_shape("masked_select", [array_of(input, "masked_select").shape, mask.shape])
    return getitem(input.expand(shape), mask.expand(shape))


def shape_depends_on(array: Array) -> None:
    """Rule out a replay of the step being recorded, since `array`'s values decide a shape."""
    observe(array)
    require_eager("has a Function or a hook whose shapes depend on the data", inside_call=True)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """Return `input` where the bool tensor `condition` is true, and `other` elsewhere.

    The three are broadcast, and `input` and `other` may be numbers. With a condition alone, it
    returns `nonzero(condition, as_tuple=True)`.

    Examples:
        >>> x = impl.tensor([-1, 2, -3])
        >>> impl.where(x > 0, x, 0)
        tensor([0, 2, 0])
    """
    if input is None or other is None:
        if input is not other:
            raise TypeError("where takes a condition alone, or with two values")
        return nonzero(condition, as_tuple=True)
    return arithmetic.where(input, condition, other)


def _resolve(input: Tensor, key: Any) -> tuple[Tensor, FancyIndex]:
    """Split `key` into its two stages: return the view, and the fancy index to apply to it.

    A mask is turned into the indices of its true elements.
    """
    items = [_parse_item(item) for item in _key_items(key)]
    spare = input.ndim - sum(map(_dims_taken, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for a tensor of shape {input.shape}")
    basic: list[Any] = []
    by_dim: dict[int, Tensor] = {}
    source = dim = 0  # the dimension that the next item applies to, in `input` and in the view
    for item in items:
        taken = spare if item is ... else _dims_taken(item)
        if not isinstance(item, core.Tensor):
            basic.append(item)
        elif not _is_mask(item):
            basic.append(slice(None))
            by_dim[dim] = item
        elif item.shape == input.shape[source : source + taken]:
            basic += [slice(None)] * taken or [None]
            by_dim.update(enumerate(nonzero(item, as_tuple=True), dim))
        else:
            raise IndexError(f"a mask of shape {item.shape} does not fit shape {input.shape}")
        source += taken
        dim += taken if item is ... else 0 if isinstance(item, int) else max(taken, 1)
    view = core.apply(layout.select, input, tuple(basic if ... in basic else [*basic, ...]))
    return view, FancyIndex(tuple(by_dim), list(by_dim.values()))


def _is_index_put(key: Any, value: Tensor) -> bool:
    """Return whether torch assigns `value` with `index_put`, which converts no type.

    It does convert when it copies into a view, and when it fills one mask with a single value.
    """
    items = [_parse_item(item) for item in _key_items(key) if not isinstance(item, bool)]
    indices = [item for item in items if isinstance(item, core.Tensor)]
    is_fill = value.numel() == 1 and len(indices) == 1 and _is_mask(indices[0])
    return bool(indices) and not is_fill


def _key_items(key: Any) -> tuple[Any, ...]:
    """Return the items of `key` as a tuple.

    As in torch, a short list that holds more than numbers counts as a tuple, and not as one item.
    """
    is_short_list = isinstance(key, list) and len(key) < 32
    if is_short_list and not all(isinstance(item, int | np.generic) for item in key):
        return tuple(key)
    return key if isinstance(key, tuple) else (key,)


def _parse_item(item: Any) -> Any:
    """Check one item of a key, and return it as None, `...`, an int, a slice or a tensor."""
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        item = slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        if item.step is not None and item.step <= 0:
            raise ValueError("a slice's step must be greater than zero. See flip.")
        return item
    array = item._array if isinstance(item, core.Tensor) else np.array(values_of(item))
    if array.dtype.kind not in "biu" and (array.size or isinstance(item, core.Tensor)):
        raise IndexError(f"an index holds integers or bools, not {array.dtype}")
    if not isinstance(item, core.Tensor):
        is_mask = array.dtype == bool or (isinstance(item, np.ndarray) and array.dtype == np.uint8)
        item = core.wrap(array if is_mask else array.astype(np.int64))
    return item if array.ndim or _is_mask(item) else int(item)


def _is_mask(item: Tensor) -> bool:
    """Return whether an index tensor is a mask (bool or uint8), and not a list of positions."""
    return item._array.dtype.kind != "i"


def _dims_taken(item: Any) -> int:
    """Return how many dimensions of the indexed tensor one item of a key consumes."""
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, core.Tensor) and _is_mask(item) else 1


def _indexed_shape(view: Tensor, fancy: FancyIndex) -> tuple[int, ...]:
    """Return the shape that `fancy.read(view)` would have, without reading anything."""
    if not fancy.dims:
        return view.shape
    try:
        common = np.broadcast_shapes(*(index.shape for index in fancy.indices))
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in fancy.indices)
        raise IndexError(f"indices of shapes {shapes} do not broadcast") from None
    rest = [size for dim, size in enumerate(view.shape) if dim not in fancy.dims]
    # The indices' shape replaces the indexed dimensions if they are adjacent, or else comes first.
    at = fancy.dims[0] if fancy.dims[-1] - fancy.dims[0] < len(fancy.dims) else 0
    return (*rest[:at], *common, *rest[at:])


def _scatter(input: Tensor, dim: int, index: Tensor, src: Operand, accumulate: bool) -> Tensor:
    """Check the arguments of `scatter`, or of `scatter_add` if `accumulate`, and compute it."""
    require_one_dtype("scatter_add" if accumulate else "scatter", input, src)
    if not array_of(index, "scatter").size:
        return input.clone()
    target, fancy, values = scatter_operands(input, dim, index, src, "scatter")
    return as_non_view(fancy.written(target, values, accumulate).view(input.shape))


def scatter_operands(
    input: Tensor, dim: int, index: Tensor, src: Operand, function: str
) -> tuple[Tensor, FancyIndex, Tensor]:
    """Check a scatter, and return `input` with a dimension or more, where to write, and what."""
    target, index, values = at_least_1d(input), at_least_1d(index), as_type(src, input.dtype)
    if isinstance(src, core.Tensor):
        values = at_least_1d(values)
        if values.ndim != index.ndim or any(map(operator.lt, values.shape, index.shape)):
            raise RuntimeError(f"{function}: src {src.shape} does not cover index {index.shape}")
        values = values[tuple(map(slice, index.shape))]
    return target, _index_along(target, dim, index, function), values


def _index_along(input: Tensor, dim: int, index: Tensor, function: str) -> FancyIndex:
    """Return the fancy index for a gather or scatter along `dim`.

    It has `index` for that dimension, and each element's own coordinate for all the others.
    """
    dim = resolve_dim(dim, input.ndim)
    sizes = enumerate(zip(index.shape, input.shape, strict=False))
    if index.ndim != input.ndim or any(axis != dim and m > n for axis, (m, n) in sizes):
        raise RuntimeError(f"{function}: index {index.shape} does not fit input {input.shape}")
    indices = [core.wrap(grid) for grid in np.indices(index.shape, sparse=True)]
    indices[dim] = checked_index(index, input.size(dim), function)
    return FancyIndex(tuple(range(input.ndim)), indices)


def checked_index(index: Tensor, size: int, function: str) -> Tensor:
    """Return `index`, after checking that it holds integers from 0 to `size - 1`."""
    if array_of(index, function).dtype.kind != "i":
        raise RuntimeError(f"{function} takes int64 indices, not {index.dtype}. Use long().")
    dispatch(indexing.require_within, index._array, size, f"{function}: index")
    return index


def _index_for(input: Tensor, index: Tensor) -> Tensor:
    """Return `index`, moved to `input`'s GPU if it is on the CPU and `input` is not."""
    needs_move = isinstance(index._array, np.ndarray) and type(input._array) is not np.ndarray
    return on_device(index, input.device) if needs_move else index


def at_least_1d(input: Tensor) -> Tensor:
    """Return `input`, or a view of it as a vector if it is 0-d."""
    return input if input.ndim else input.view(1)
