"""Whether ops build a graph. The mode belongs to the thread, since a rank may be one."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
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

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        """`@no_grad` works without its parentheses too."""
        return super().__new__(cls) if function is None else cls()(function)

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(grad_mode.enabled)
        grad_mode.enabled = self._enabled

    def __exit__(self, *exception: Any) -> None:
        grad_mode.enabled = self._outer.pop()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> Any:
            with type(self)():
                result = function(*args, **kwargs)
            return self._resuming(result) if inspect.isgenerator(result) else result

        return switched

    def _resuming(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Switch whenever the generator runs, and not while its caller does."""
        resume, value = generator.send, None
        while True:
            try:
                with type(self)():
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:
                resume, value = generator.throw, error


class no_grad(_Switch):
    """A context manager or decorator under which no graph is built."""

    _enabled = False


class enable_grad(_Switch):
    """A context manager or decorator that lifts `no_grad`."""

    _enabled = True
