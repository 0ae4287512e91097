"""Whether ops build a graph. The mode belongs to the thread, since a rank may be one."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Mode(threading.local):
    enabled = True


grad_mode = _Mode()


def is_grad_enabled() -> bool:
    return grad_mode.enabled


class _Switch:
    _enabled: bool

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(grad_mode.enabled)
        grad_mode.enabled = self._enabled

    def __exit__(self, *exception: Any) -> None:
        grad_mode.enabled = self._outer.pop()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            with type(self)():
                return function(*args, **kwargs)

        return switched


class no_grad(_Switch):
    """A context manager or decorator under which no graph is built."""

    _enabled = False


class enable_grad(_Switch):
    """A context manager or decorator that lifts `no_grad`."""

    _enabled = True
