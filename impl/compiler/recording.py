"""A step as a straight list of kernel calls.

An array that the step was given, or that one of its calls made, is a variable: a replay substitutes
the new one. Any other array is state, such as a weight, and is used where it lies. A replay does
the step's array work and none of its Python, so it leaves `.grad` and version counters alone, and
it repeats the choice between overwriting and adding: a step must call `zero_grad` itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from impl.autograd.tensor import Tensor, wrap
from impl.backend.dispatch import Array, Call, NotReplayableError, dispatch, taping


@dataclass(frozen=True)
class Recording:
    """It keeps the recorded arrays alive, so their ids can name the variables."""

    inputs: tuple[Array, ...]
    calls: tuple[Call, ...]
    output: Array

    def replay(self, *inputs: Tensor) -> Tensor:
        """Do the step's work again on new inputs of the recorded shapes and types."""
        arrays = tuple(each._array for each in inputs)
        if _forms(arrays) != _forms(self.inputs):
            raise NotReplayableError(f"recorded on {_forms(self.inputs)}, given {_forms(arrays)}")
        current: dict[int, Any] = {}
        _bind(current, self.inputs, arrays)
        for kernel, args, result in self.calls:
            _bind(current, result, dispatch(kernel, *(current.get(id(arg), arg) for arg in args)))
        return wrap(current.get(id(self.output), self.output))


def record(step: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, Recording]:
    """Run `step(*inputs)` eagerly. Return its result, and a recording of how it came about."""
    # A view each, so that a tensor passed twice is two variables.
    inputs = tuple(wrap(each._array.view(), each._version) for each in inputs)
    with taping() as calls:
        output = step(*inputs)
    return output, Recording(tuple(each._array for each in inputs), tuple(calls), output._array)


def _bind(current: dict[int, Any], recorded: Any, new: Any) -> None:
    if isinstance(recorded, tuple):
        for pair in zip(recorded, new, strict=True):
            _bind(current, *pair)
    elif hasattr(recorded, "shape"):
        current[id(recorded)] = new


def _forms(arrays: tuple[Array, ...]) -> str:
    return ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
