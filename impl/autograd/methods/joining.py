"""Joining, repeating and splitting along a dimension. The parts of a split are views."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from impl.autograd import tensor as core
from impl.autograd.methods.operands import array_of, cast, result_type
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


def repeat(input: Tensor, *repeats: Sizes) -> Tensor:
    counts = as_shape(repeats)
    if len(counts) < input.ndim:
        raise RuntimeError(f"repeat: shape {input.shape} needs {input.ndim} counts or more")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spaced = input.reshape([each for _, size in pairs for each in (1, size)])
    tiles = spaced.expand([each for pair in pairs for each in pair]).clone()
    return tiles.view([count * size for count, size in pairs])


@numpy_names
def repeat_interleave(input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        input, dim = input.flatten(), 0
    counts = repeats.numpy() if isinstance(repeats, core.Tensor) else repeats
    rows = dispatch(np.repeat, np.arange(input.size(dim)), counts)
    return input.index_select(dim, core.wrap(rows))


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
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(tensor, dim, *each) for each in zip(starts, lengths, strict=False))


@numpy_names
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Parts of equal size but for the last. There may be fewer than `chunks`."""
    if chunks < 1:
        raise RuntimeError(f"chunk: chunks must be 1 or more, got {chunks}")
    size = _length(input, dim, "chunk")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@numpy_names
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    before = [slice(None)] * position(dim, input.ndim)
    return tuple(input[(*before, each)] for each in range(_length(input, dim, "unbind")))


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
