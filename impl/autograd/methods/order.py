"""The largest and smallest elements, and sorting."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from impl.autograd import tensor as core
from impl.autograd.methods.arithmetic import maximum, minimum
from impl.autograd.methods.operands import array_of
from impl.autograd.methods.reductions import reduced_dims
from impl.autograd.shapes import Dims, numpy_names, position
from impl.ops import reductions
from impl.ops.op import Op

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


@numpy_names
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return core.apply(reductions.amax, input, _filled_dims(input, dim, "amax"), keepdim)


@numpy_names
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return core.apply(reductions.amin, input, _filled_dims(input, dim, "amin"), keepdim)


@numpy_names
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _index_of(reductions.argmax, input, dim, keepdim)


@numpy_names
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _index_of(reductions.argmin, input, dim, keepdim)


@numpy_names
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; the values and indices along `dim`; or `maximum` with a tensor."""
    if isinstance(dim, core.Tensor):
        return maximum(input, dim)
    return amax(input) if dim is None else _at(input, dim, argmax(input, dim, True), keepdim)


@numpy_names
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; the values and indices along `dim`; or `minimum` with a tensor."""
    if isinstance(dim, core.Tensor):
        return minimum(input, dim)
    return amin(input) if dim is None else _at(input, dim, argmin(input, dim, True), keepdim)


@numpy_names
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """It is always stable."""
    dim = position(dim, array_of(input, "argsort").ndim)
    if not input.ndim:
        return argmax(input)
    return core.apply(reductions.argsort, input, dim, descending).contiguous()


@numpy_names
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    return _at(input, dim, argsort(input, dim, descending), True)


@numpy_names
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """They are always sorted."""
    indices = argsort(input, dim, largest)
    if not 0 <= k <= (available := input.size(dim) if input.ndim else 1):
        raise RuntimeError(f"topk: k must be 0 to {available}, got {k}")
    return _at(input, dim, indices.narrow(dim, 0, k).contiguous() if input.ndim else indices, True)


def _filled_dims(input: Tensor, dim: Dims, function: str) -> tuple[int, ...]:
    dims = reduced_dims(input, dim, function)
    if not all(input._array.shape[each] for each in dims):
        raise RuntimeError(f"{function}: shape {input.shape} has no element to choose there")
    return dims


def _index_of(op: Op, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    dims = _filled_dims(input, None if dim is None else position(dim, input.ndim), op.name)
    return core.apply(op, input, dims[0] if dims and dim is not None else None, keepdim)


def _at(input: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    values = input.gather(dim, indices)
    if keepdim:
        return ValuesAndIndices(values, indices)
    return ValuesAndIndices(values.squeeze(dim), indices.squeeze(dim))
