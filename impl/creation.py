"""The functions that make tensors: from values, from NumPy arrays, from a pattern and at random.

Most take the keywords `dtype`, `device` and `requires_grad`, which `Options` declares.
"""

from __future__ import annotations

import math
from typing import Any, Unpack

import numpy as np

from impl import dtypes
from impl.autograd.methods.conversion import Options, copied, create, filled, like, shared
from impl.autograd.methods.operands import (
    Operand,
    array_of,
    as_operand,
    common_shape,
    require_floats,
    result_type,
    widened,
)
from impl.autograd.shapes import Sizes, as_shape
from impl.autograd.tensor import Tensor, apply, wrap
from impl.backend import Array, dispatch
from impl.backend.dispatch import as_constant
from impl.devices import Device
from impl.dtypes import float32, int64
from impl.ops import sampling, unary
from impl.ops.sampling import Source


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """Return a new tensor with a copy of `data`.

    Args:
        data: A number, nested lists of numbers, a NumPy array or a tensor.
        **options: `dtype`, `device` and `requires_grad`. Without a `dtype`, Python's floats become
            float32 and its ints int64, while an array or a tensor keeps its dtype.

    Examples:
        >>> impl.tensor([[1, 2], [3, 4]])
        tensor([[1, 2],
                [3, 4]])
        >>> impl.tensor([1, 2], dtype=impl.float64, requires_grad=True)
        tensor([1., 2.], dtype=impl.float64, requires_grad=True)
    """
    return copied(data, None, options)


def as_tensor(data: Any, dtype: dtypes.dtype | None = None, device: Device = None) -> Tensor:
    """Return `data` as a tensor, and copy it only if that is necessary.

    A tensor that has the `dtype` and `device` already is returned itself, and such a NumPy array
    shares its memory with the result.
    """
    return shared(data, dtype, device)


def from_numpy(array: Array) -> Tensor:
    """Return a tensor that shares a NumPy array's memory, so a change to one shows in both."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
    dtypes.of(array.dtype)
    return wrap(array.view(np.ndarray))


def is_tensor(obj: object) -> bool:
    """Return whether `obj` is an `impl.Tensor`."""
    return isinstance(obj, Tensor)


def full(size: Sizes, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of shape `size` that is filled with `fill_value`.

    It takes `dtype`, `device` and `requires_grad`. The default dtype follows from the value.
    """
    return filled(as_shape((size,)), fill_value, result_type(as_operand(fill_value)), options)


def zeros(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of zeros, as in `zeros(2, 3)` or `zeros((2, 3))`.

    It takes `dtype` (float32 by default), `device` and `requires_grad`.
    """
    return filled(as_shape(sizes, size), 0, float32, options)


def empty(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor that is meant to be overwritten. Unlike in torch, it is `zeros`."""
    return zeros(*sizes, size=size, **options)  # zeroed memory costs nothing extra


def ones(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of ones, as in `ones(2, 3)` or `ones((2, 3))`.

    It takes `dtype` (float32 by default), `device` and `requires_grad`.
    """
    return filled(as_shape(sizes, size), 1, float32, options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a matrix of `n` rows and `m` (or `n`) columns with ones on its diagonal.

    It takes `dtype` (float32 by default), `device` and `requires_grad`.
    """
    shape = (n, n if m is None else m)
    return create(lambda shape, dtype: np.eye(*shape, dtype=dtype), shape, float32, options)


def arange(
    start: Operand = 0, end: Operand | None = None, step: Operand = 1, **options: Unpack[Options]
) -> Tensor:
    """Return a vector that counts from `start` in steps of `step`, and stops before `end`.

    A single argument is the end. It takes `dtype`, `device` and `requires_grad`. The default dtype
    is int64 if all arguments are ints, and otherwise float32. Unlike in torch, an integer `dtype`
    is refused if an argument has a fraction.

    Examples:
        >>> impl.arange(3), impl.arange(1, 2, 0.5)
        (tensor([0, 1, 2]), tensor([1.0000, 1.5000]))
    """
    bounds = map(as_operand, (0, start, step) if end is None else (start, end, step))
    first, last, stride = (bound.item() if isinstance(bound, Tensor) else bound for bound in bounds)
    if not stride or not 0 <= (last - first) / stride < math.inf:
        raise RuntimeError(f"arange cannot go from {first} to {last} in steps of {stride}")
    is_int = all(isinstance(bound, int) for bound in (first, last, stride))
    if first % 1 or last % 1 or stride % 1:
        _require_floats("arange with a fraction", options)
    count = -((first - last) // stride) if is_int else math.ceil((last - first) / stride)
    values = first + stride * np.arange(count)  # in 64 bits, whatever the result's type
    return copied(as_constant(values), int64 if is_int else float32, options)


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    """Return `steps` evenly spaced values from `start` to `end`, with both ends included.

    It takes `dtype` (float32 by default), `device` and `requires_grad`. Unlike in torch, an integer
    `dtype` is refused.
    """
    _require_floats("linspace", options)
    return copied(as_constant(np.linspace(float(start), float(end), steps)), float32, options)


def rand(
    *sizes: Sizes, size: Sizes | None = None, generator: Source = None, **options: Unpack[Options]
) -> Tensor:
    """Return a tensor of the given sizes, drawn uniformly from [0, 1).

    It takes `dtype` (float32 by default), `device` and `requires_grad`. Without a `generator`, it
    draws from the one that `impl.manual_seed` seeds.
    """
    return create(sampling.uniform, as_shape(sizes, size), float32, options, generator)


def randn(
    *sizes: Sizes, size: Sizes | None = None, generator: Source = None, **options: Unpack[Options]
) -> Tensor:
    """Return a tensor of the given sizes, drawn from the standard normal distribution.

    It takes `dtype` (float32 by default), `device` and `requires_grad`. Without a `generator`, it
    draws from the one that `impl.manual_seed` seeds.
    """
    return create(sampling.normal, as_shape(sizes, size), float32, options, generator)


def normal(
    mean: Operand,
    std: Operand = 1.0,
    size: Sizes | None = None,
    *,
    generator: Source = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return draws from the normal distributions with the given means and standard deviations.

    If `mean` or `std` is a tensor, they are broadcast, and the first tensor gives the result its
    dtype and device. As in torch, their gradients are zero. To train them, use
    `mean + std * randn_like(mean)`.

    If both are numbers, it needs a `size`, and takes `dtype` (float32 by default), `device` and
    `requires_grad`.

    Examples:
        >>> impl.normal(impl.tensor([0.0, 100.0]), 0.001).round().abs()
        tensor([  0., 100.])
        >>> impl.normal(0, 1, (2, 3)).shape
        (2, 3)
    """
    mean, std = as_operand(mean), as_operand(std)
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if isinstance(std, Tensor):
        dispatch(sampling.require_deviations, widened(std.detach())._array)
    elif not std >= 0:
        raise RuntimeError(f"normal: std must be 0 or more, got {std}")
    if not tensors:
        if size is None:
            raise TypeError("normal needs a size if both mean and std are numbers")
        noise = randn(size, generator=generator, **options)
        return (noise.detach() * std + mean).requires_grad_(noise.requires_grad)
    for name in options if size is None else ["size"]:
        raise TypeError(f"normal takes {name} only if both mean and std are numbers")
    shape, first = common_shape("normal", [x.shape for x in tensors]), tensors[0]
    require_floats("normal", first)
    noise = randn(shape, generator=generator, dtype=first.dtype, device=first.device)
    drawn = (noise * std + mean).to(first.dtype)
    return apply(unary.stepwise, drawn, np.copy)  # This op's gradient is 0.


def randint(
    *args: Any,
    low: int | None = None,
    high: int | None = None,
    size: Sizes | None = None,
    generator: Source = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return random integers from `low` up to, but not including, `high`.

    Call it as `randint(high, size)`, where `low` is 0, or as `randint(low, high, size)`. `size` is
    a tuple. It takes `dtype` (int64 by default), `device` and `requires_grad`.
    """
    given: list[Any] = [*args, *(arg for arg in (low, high, size) if arg is not None)]
    *bounds, shape = given
    if len(bounds) not in (1, 2) or not isinstance(shape, list | tuple):
        raise TypeError("randint takes (high, size) or (low, high, size), with a tuple as the size")
    low, high = map(int, (0, *bounds)[-2:])
    if low >= high:
        raise RuntimeError(f"randint: low must be below high, got {low} and {high}")
    return create(sampling.integers, as_shape((shape,)), int64, options, generator, low, high)


def randperm(n: int, *, generator: Source = None, **options: Unpack[Options]) -> Tensor:
    """Return the integers from 0 to `n - 1` in random order, as int64 unless `dtype` is given."""
    return create(sampling.permutation, as_shape((n,)), int64, options, generator)


def full_like(input: Tensor, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of `fill_value` with `input`'s shape, and by default its dtype and device."""
    return filled(array_of(input, "full_like").shape, fill_value, input.dtype, like(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of zeros with `input`'s shape, and by default its dtype and device."""
    return filled(array_of(input, "zeros_like").shape, 0, input.dtype, like(input, options))


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return a tensor like `input` to be overwritten. Unlike in torch, it is `zeros_like`."""
    return zeros_like(input, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of ones with `input`'s shape, and by default its dtype and device."""
    return filled(array_of(input, "ones_like").shape, 1, input.dtype, like(input, options))


def rand_like(input: Tensor, *, generator: Source = None, **options: Unpack[Options]) -> Tensor:
    """Draw uniformly from [0, 1) in `input`'s shape, by default with its dtype and device."""
    shape = array_of(input, "rand_like").shape
    return create(sampling.uniform, shape, input.dtype, like(input, options), generator)


def randn_like(input: Tensor, *, generator: Source = None, **options: Unpack[Options]) -> Tensor:
    """Return standard normal draws with `input`'s shape, and by default its dtype and device."""
    shape = array_of(input, "randn_like").shape
    return create(sampling.normal, shape, input.dtype, like(input, options), generator)


def randint_like(input: Tensor, *bounds: int, **options: Any) -> Tensor:
    """Return random integers with `input`'s shape, and by default its dtype and device.

    Call it as `randint_like(input, high)` or `randint_like(input, low, high)`. `high` is excluded.
    """
    shape = array_of(input, "randint_like").shape
    options["dtype"] = options.get("dtype") or input.dtype
    return randint(*bounds, size=shape, **like(input, options))  # type: ignore[arg-type]


def _require_floats(function: str, options: Options) -> None:
    """Refuse an integer `dtype`, for which torch rounds in a different way for each type."""
    if not dtypes.named(options.get("dtype") or float32).is_floating_point:
        raise NotImplementedError(f"{function} does not support an integer dtype. Convert after.")
