"""Kernels that draw random numbers. A replay calls them again, and so draws new ones.

All but dropout's masks are drawn on the host, so a seed gives the same numbers on every device. A
`generator` of None stands for the default one of the thread that runs the kernel.
"""

from typing import Any

import numpy as np

from impl import backend, dtypes
from impl.backend import Array
from impl.backend.dispatch import pure
from impl.backend.faults import Fault
from impl.backend.memory import as_array, as_contiguous, device_of, moved, on_host
from impl.devices import device
from impl.generator import Generator, stream
from impl.ops.op import Shape

Source = Generator | None
_NO_PROBABILITY = Fault(RuntimeError, "bernoulli takes probabilities between 0 and 1")
_NO_DEVIATION = Fault(RuntimeError, "normal: std must be 0 or more")


def uniform(shape: Shape, dtype: np.dtype[Any], generator: Source) -> Array:
    """Draw an array uniformly from [0, 1)."""
    if dtypes.is_half(dtype):  # draw multiples of its spacing, since rounding could give 1
        steps = 2048 if dtype == np.float16 else 256
        return (stream(generator).integers(steps, size=shape) / steps).astype(dtype)
    return stream(generator).random(shape, _floating(dtype))


def normal(shape: Shape, dtype: np.dtype[Any], generator: Source) -> Array:
    """Draw an array from the standard normal distribution."""
    return stream(generator).standard_normal(shape, _floating(dtype)).astype(dtype, copy=False)


@pure
def require_deviations(std: Array) -> None:
    """Raise the error of `impl.normal` if a standard deviation is negative or NaN."""
    backend.of(std).require_within(as_array((std >= 0).astype(np.int32)), 1, 1, _NO_DEVIATION)


def integers(shape: Shape, dtype: np.dtype[Any], generator: Source, low: int, high: int) -> Array:
    """Draw an array of integers from `low` up to, but not including, `high`."""
    if dtypes.is_float(dtype):
        return stream(generator).integers(low, high, shape).astype(dtype)
    return stream(generator).integers(low, high, shape, dtype)


def permutation(shape: Shape, dtype: np.dtype[Any], generator: Source) -> Array:
    """Return the integers from 0 to `shape[0] - 1` in random order."""
    return stream(generator).permutation(shape[0]).astype(dtype, copy=False)


def bernoulli(p: Array, generator: Source) -> Array:
    """Draw 1 with the probability in each element of `p`, and otherwise 0."""
    chances = p.astype(np.float32) if dtypes.is_half(p.dtype) else p
    backend.of(p).require_within(chances, 0, 1, _NO_PROBABILITY)
    return (moved(stream(generator).random(p.shape), device_of(p)) < chances).astype(p.dtype)


def dropout_mask(shape: Shape, dtype: np.dtype[Any], p: float, target: device) -> Array:
    """Draw a mask on the device `target`: 0 with probability `p`, and otherwise `1 / (1 - p)`."""
    return backend.on(target).dropout_mask(shape, dtype, p, stream(None), target)


def multinomial(weights: Array, count: int, replacement: bool, generator: Source) -> Array:
    """Draw `count` indices for each row of `weights`, with probabilities in proportion to it."""
    rows = on_host(weights).reshape(-1, weights.shape[-1]).astype(np.float64)
    totals = rows.sum(1, keepdims=True)
    if not ((rows >= 0).all() and np.isfinite(totals).all() and totals.all()):
        raise RuntimeError("multinomial takes finite weights of 0 or more, with a sum above 0")
    if replacement:
        drawn = np.array([stream(generator).choice(len(p), count, p=p) for p in rows / totals], int)
    else:  # Sorting exponential draws divided by the weights is sampling without replacement.
        drawn = np.argsort(stream(generator).standard_exponential(rows.shape) / rows, 1)[:, :count]
    return moved(as_contiguous(drawn).reshape(*weights.shape[:-1], count), device_of(weights))


def _floating(dtype: np.dtype[Any]) -> Any:
    """Return the dtype to draw in for a result of `dtype`: float32 or float64. Refuse integers."""
    if not dtypes.is_float(dtype):
        raise RuntimeError(f"these draws need a floating-point type, not {dtype}. See randint.")
    return np.promote_types(dtype, np.float32)
