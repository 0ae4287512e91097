"""How every loop is compiled: cached on disk, free of the GIL, with IEEE arithmetic."""

from collections.abc import Callable
from typing import Any

import numba


def jit(loop: Callable[..., Any]) -> Callable[..., Any]:
    return numba.njit(loop, cache=True, nogil=True, error_model="numpy")


def inline(part: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a hot loop, which must not cost a call."""
    return numba.njit(part, forceinline=True, error_model="numpy")
