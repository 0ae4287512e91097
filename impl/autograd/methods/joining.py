"""Joining, repeating and splitting along a dimension. The parts of a split are views."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from impl.autograd import tensor as core
from impl.autograd.graph import SplitNode
from impl.autograd.methods.operands import array_of, cast, fresh, result_type, values_of
from impl.autograd.shapes import Sizes, as_shape, numpy_names, position
from impl.backend import dispatch
from impl.ops import layout

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


@numpy_names
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not all(each.ndim for each in _listed(tensors, "cat")):
        raise RuntimeError("cat cannot join 0-d tensors. Use stack.")
    dtype = result_type(*tensors)
    shape = next((each.shape for each in tensors if each.shape != (0,)), (0,))
    dim = position(dim, len(shape)) if shape != (0,) else 0
    rest = (*shape[:dim], 0, *shape[dim + 1 :])
    # An empty vector joins anything, as in torch.
    parts = [cast(each.view(rest) if each.shape == (0,) else each, dtype) for each in tensors]
    for number, part in enumerate(parts):
        other = part._array.shape
        if len(other) != len(rest) or (*other[:dim], 0, *other[dim + 1 :]) != rest:
            raise RuntimeError(
                f"cat: tensor {number} has shape {other}, which must match {shape} "
                f"outside dimension {dim}"
            )
    starts = tuple(itertools.accumulate((part.size(dim) for part in parts), initial=0))
    return core.apply(layout.cat.spread(len(parts)), dim, starts, *parts)


@numpy_names
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(shapes := dict.fromkeys(each.shape for each in _listed(tensors, "stack"))) > 1:
        raise RuntimeError(f"stack needs one shape, got {' and '.join(map(str, shapes))}")
    return cat([each.unsqueeze(dim) for each in tensors], dim)


def repeat(input: Tensor, *sizes: Sizes, repeats: Sizes | None = None) -> Tensor:
    counts = as_shape(sizes, repeats)
    if len(counts) < input.ndim:
        raise RuntimeError(f"repeat: shape {input.shape} needs {input.ndim} counts or more")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spaced = input.reshape([each for _, size in pairs for each in (1, size)])
    tiles = spaced.expand([each for pair in pairs for each in pair]).clone()
    return fresh(tiles.view([count * size for count, size in pairs]))


@numpy_names
def repeat_interleave(input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        input, dim = input.flatten(), 0
    counts = values_of(repeats)
    rows = dispatch(np.repeat, np.arange(input.size(dim)), counts)
    return input.index_select(dim, core.wrap(rows))


def roll(input: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    if dims is None or dims == ():
        return fresh(roll(input.flatten(), shifts, 0).view(input.shape))
    for shift, dim in zip(as_shape((shifts,)), as_shape((dims,)), strict=True):
        input = input.index_select(dim, core.wrap(np.roll(np.arange(input.size(dim)), shift)))
    return input


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    size = _length(input, dim, "narrow")
    first = operator.index(start) + size * (start < 0)
    if not 0 <= first <= first + length <= size:
        raise RuntimeError(f"narrow: {length} elements from {start} do not lie within {size}")
    return input[(*[slice(None)] * position(dim, input.ndim), slice(first, first + length))]


@numpy_names
def split(tensor: Tensor, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    size, given = _length(tensor, dim, "split"), split_size_or_sections
    if isinstance(given, Sequence):
        lengths = list(given)
    elif given > 0:
        lengths = [min(given, size - start) for start in range(0, size or 1, given)]
    else:
        lengths = [given]
    if sum(lengths) != size or min(lengths, default=0) < 0:
        raise RuntimeError(f"split: parts of {given} cannot make up a dimension of {size}")
    bounds = itertools.pairwise(itertools.accumulate(map(operator.index, lengths), initial=0))
    return _parts(tensor, dim, [slice(*each) for each in bounds])


@numpy_names
def split_by(input: Tensor, split_size: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """`split`, with the method's name for its argument."""
    return split(input, split_size, dim)


@numpy_names
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Parts of equal size but for the last. There may be fewer than `chunks`."""
    if chunks < 1:
        raise RuntimeError(f"chunk: chunks must be 1 or more, got {chunks}")
    size = _length(input, dim, "chunk")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@numpy_names
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return _parts(input, dim, range(_length(input, dim, "unbind")))


def _parts(input: Tensor, dim: int, places: Sequence[int | slice]) -> tuple[Tensor, ...]:
    keys = [(*[slice(None)] * position(dim, input.ndim), each, ...) for each in places]
    parts = tuple(core.apply(layout.select, input, key) for key in keys)
    if parts and parts[0]._requires_grad:
        node = SplitNode(input._edge, keys)
        for output, part in enumerate(parts):
            part._attach(node, output)
    return parts


def _length(input: Tensor, dim: int, function: str) -> int:
    if not array_of(input, function).ndim:
        raise RuntimeError(f"{function} needs a tensor with a dimension")
    return input.size(dim)


def _listed(tensors: Sequence[Tensor], function: str) -> Sequence[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{function} takes a list of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise RuntimeError(f"{function} needs at least one tensor")
    for each in tensors:
        array_of(each, function)
    return tensors
