"""Making tensors from values, from NumPy arrays and at random."""

import threading
from typing import Any

import numpy as np

from impl import dtypes
from impl.autograd.mode import no_grad
from impl.autograd.shapes import Sizes, as_shape
from impl.autograd.tensor import Tensor, wrap
from impl.backend import Array, dispatch

Dtype = dtypes.dtype | None


@no_grad()  # tensors among the values are read, not tracked
def tensor(data: Any, *, dtype: Dtype = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data`. Python floats become float32; arrays and tensors keep their type."""
    if isinstance(data, Tensor):
        data = data._array
    found = np.asarray(data).dtype
    if found.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers, but the data is of type {found}")
    if dtype is None:
        is_plain_float = found == np.float64 and not _holds_numpy(data)
        dtype = dtypes.float32 if is_plain_float else dtypes.of(found)
    return wrap(dispatch(np.array, data, dtypes.to_numpy(dtype))).requires_grad_(requires_grad)


def from_numpy(array: Array) -> Tensor:
    """A tensor that shares `array`'s memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
    dtypes.of(array.dtype)
    return wrap(array.view(np.ndarray))


def zeros(*size: Sizes, dtype: Dtype = None, requires_grad: bool = False) -> Tensor:
    return _make(np.zeros, size, dtype, requires_grad)


def ones(*size: Sizes, dtype: Dtype = None, requires_grad: bool = False) -> Tensor:
    return _make(np.ones, size, dtype, requires_grad)


def rand(*size: Sizes, dtype: Dtype = None, requires_grad: bool = False) -> Tensor:
    """Uniform on [0, 1)."""
    return _make(_random.uniform, size, dtype, requires_grad)


def randn(*size: Sizes, dtype: Dtype = None, requires_grad: bool = False) -> Tensor:
    """Standard normal."""
    return _make(_random.normal, size, dtype, requires_grad)


def manual_seed(seed: int) -> None:
    """Seed this thread's random draws. The values differ from torch's for the same seed."""
    _random.generator = np.random.default_rng(int(seed) % 2**64)


class _Random(threading.local):
    """Per thread, since a rank may be one."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng()

    def uniform(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.generator.random(shape, dtype)

    def normal(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.generator.standard_normal(shape, dtype)


_random = _Random()


def _make(kernel: Any, size: tuple[Sizes, ...], dtype: Dtype, requires_grad: bool) -> Tensor:
    array = dispatch(kernel, as_shape(size), dtypes.to_numpy(dtype or dtypes.float32))
    return wrap(array).requires_grad_(requires_grad)


def _holds_numpy(data: Any) -> bool:
    """Whether nested lists hold float64 values that were chosen, not just Python's floats."""
    if isinstance(data, list | tuple):
        return any(map(_holds_numpy, data))
    return isinstance(data, np.ndarray | np.generic | Tensor) and np.asarray(data).dtype == float
