"""Kernels that draw random numbers. A replay calls them again, and so draws anew."""

from typing import Any

import numpy as np

from impl.backend import Array
from impl.generator import Generator, stream
from impl.ops.op import Shape

Source = Generator | None


def uniform(shape: Shape, dtype: np.dtype[Any], source: Source) -> Array:
    """On [0, 1)."""
    if dtype == np.float16:  # on its own grid, since rounding could give 1
        return (stream(source).integers(2048, size=shape) / 2048).astype(dtype)
    return stream(source).random(shape, _floating(dtype))


def normal(shape: Shape, dtype: np.dtype[Any], source: Source) -> Array:
    return stream(source).standard_normal(shape, _floating(dtype)).astype(dtype, copy=False)


def integers(shape: Shape, dtype: np.dtype[Any], source: Source, low: int, high: int) -> Array:
    if dtype.kind == "f":
        return stream(source).integers(low, high, shape).astype(dtype)
    return stream(source).integers(low, high, shape, dtype)


def permutation(shape: Shape, dtype: np.dtype[Any], source: Source) -> Array:
    return stream(source).permutation(shape[0]).astype(dtype, copy=False)


def bernoulli(p: Array, source: Source) -> Array:
    if not ((p >= 0) & (p <= 1)).all():
        raise RuntimeError("bernoulli takes probabilities between 0 and 1")
    return (stream(source).random(p.shape) < p).astype(p.dtype)


def dropout_mask(shape: Shape, dtype: np.dtype[Any], p: float) -> Array:
    """0 with probability `p`, and otherwise the factor that keeps the mean."""
    kept = stream(None).random(shape, np.float32) >= p
    return np.multiply(kept, 1 / (1 - p) if p < 1 else 0, dtype=dtype)


def multinomial(weights: Array, count: int, replacement: bool, source: Source) -> Array:
    """`count` indices for each row of `weights`."""
    rows = weights.reshape(-1, weights.shape[-1]).astype(np.float64)
    totals = rows.sum(1, keepdims=True)
    if not ((rows >= 0).all() and np.isfinite(totals).all() and totals.all()):
        raise RuntimeError("multinomial takes finite weights of 0 or more, with a sum above 0")
    if replacement:
        drawn = np.array([stream(source).choice(len(p), count, p=p) for p in rows / totals], int)
    else:  # a race of exponential clocks, each running at its weight
        drawn = np.argsort(stream(source).standard_exponential(rows.shape) / rows, 1)[:, :count]
    return np.ascontiguousarray(drawn).reshape(*weights.shape[:-1], count)


def _floating(dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "f":
        raise RuntimeError(f"these draws need a floating-point type, not {dtype}. See randint.")
    return np.promote_types(dtype, np.float32)
