"""How every loop is compiled: cached on disk, free of the GIL, with IEEE arithmetic."""

from collections.abc import Callable
from typing import Any

import numba


def jit(loop: Callable[..., Any]) -> Callable[..., Any]:
    # `fastmath` is given, or a loop would inherit that of its caller.
    return numba.njit(loop, cache=True, nogil=True, fastmath=False, error_model="numpy")


def inline(part: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a hot loop, which must not cost a call."""
    return numba.njit(part, forceinline=True, error_model="numpy")


def summing(loop: Callable[..., Any]) -> Callable[..., Any]:
    """A sum whose terms may be added in any order. NaN and infinity still propagate."""
    return numba.njit(loop, fastmath={"reassoc"}, error_model="numpy")
