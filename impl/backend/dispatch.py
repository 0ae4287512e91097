"""The one point that all work on arrays passes, and where a step can be recorded.

A kernel is a function of raw arrays and plain values. Whatever changes between steps, such as the
learning rate, reaches it inside an object that it reads each time it runs.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Kernel: TypeAlias = Callable[..., Any]

# Overflow and 0/0 give inf and NaN in silence, as in torch. `np.errstate` would cost every call.
warnings.filterwarnings("ignore", ".* encountered in ", RuntimeWarning, r"impl\.")


class Call(NamedTuple):
    kernel: Kernel
    args: tuple[Any, ...]
    result: Any


class NotReplayableError(RuntimeError):
    """The step under recording did something that a replay would get wrong."""


class _Tape(threading.local):
    calls: list[Call] | None = None


_tape = _Tape()
_Scalar = np.generic


def dispatch(kernel: Kernel, *args: Any) -> Any:
    """Run `kernel(*args)`. Under `taping`, note it as one call, whatever it does inside."""
    calls = _tape.calls
    if calls is None:
        result = kernel(*args)
        # NumPy turns a 0-d result into a scalar.
        return np.asarray(result) if isinstance(result, _Scalar) else result
    with _tape_set_to(None):
        result = dispatch(kernel, *args)
    calls.append(Call(kernel, args, result))
    return result


@contextmanager
def taping() -> Iterator[list[Call]]:
    """Collect this thread's calls."""
    calls: list[Call] = []
    with _tape_set_to(calls):
        yield calls


def observe(array: Array) -> Array:
    """Hand an array's values to Python, where no recording can follow them."""
    if _tape.calls is not None:
        require_eager("reads a tensor's value")
    return array


def require_eager(action: str) -> None:
    if _tape.calls is not None:
        raise NotReplayableError(f"the step {action}, so it cannot be replayed")


@contextmanager
def _tape_set_to(calls: list[Call] | None) -> Iterator[None]:
    previous, _tape.calls = _tape.calls, calls
    try:
        yield
    finally:
        _tape.calls = previous
