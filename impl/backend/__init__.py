"""The boundary between the framework and the device.

Ops call NumPy's functions, which other array libraries take over through NumPy's own dispatch
protocols. What NumPy has no single function for, they ask of `backend.of(array)`.
"""

import functools
from types import ModuleType

from impl.backend.dispatch import Array, dispatch

__all__ = ["Array", "dispatch", "of"]


def of(array: Array) -> ModuleType:
    """The fused kernels of the device that holds `array`. The CPU is the only device."""
    return _cpu()


@functools.cache
def _cpu() -> ModuleType:
    from impl.backend import cpu  # loads Numba, which takes most of a second

    return cpu
