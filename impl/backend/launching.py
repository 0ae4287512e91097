"""How a kernel starts the backend's loops, so that a replay can start them without the kernel."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from impl.backend.dispatch import Kernel


class Launch(NamedTuple):
    loop: Any
    args: tuple[Any, ...]


class _Thread(threading.local):
    launches: list[Launch] | None = None


_thread = _Thread()


def launch(loop: Callable[..., Any], *args: Any) -> None:
    if _thread.launches is None:
        loop(*args)
    else:
        _thread.launches.append(Launch(loop, args))


def launching(kernel: Kernel) -> Kernel:
    """Declare that, given `out` and contiguous arrays, it touches them only by `launch`."""
    kernel.only_launches = True  # type: ignore[attr-defined]
    return kernel


def launches_of(kernel: Kernel, *args: Any) -> list[Launch] | None:
    """What such a kernel would launch. Nothing runs. None for any other kernel."""
    if not hasattr(kernel, "only_launches"):
        return None
    launches = _thread.launches = []
    try:
        kernel(*args)
    finally:
        _thread.launches = None
    return launches
