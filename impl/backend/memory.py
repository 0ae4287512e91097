"""Memory that vector instructions read at full speed. NumPy aligns its own to 16 bytes only."""

import math
from typing import Any

import numpy as np

from impl.backend.dispatch import Array

LINE_BYTES = 64


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An empty array that starts on a cache line."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE_BYTES)
