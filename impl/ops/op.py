"""How an op is declared.

    @op()
    def mul(a, b):
        return a * b

    @mul.gradient("a")
    def _(grad, b):
        return grad * b

A gradient's parameter names say what the engine must keep for it: any argument of the op,
`result`, one of the op's `extras`, or `a_shape` for the shape of `a` without its values. The engine
sums a gradient over broadcast dimensions. A gradient that takes `out` returns exactly its input's
shape, in `out` if given and otherwise in a new array.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

from impl.backend.dispatch import Kernel

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Gradient:
    argument: int  # the position of the input that this is the gradient of
    kernel: Kernel
    reads: tuple[tuple[int, bool], ...]  # (position in `Op.names`, whether only its shape)
    takes_out: bool


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    forward: Kernel
    names: tuple[str, ...]  # the arguments, "result", then the extras
    extras: int
    may_be_view: bool
    gradients: list[Gradient] = field(default_factory=list)

    def gradient(self, argument: str) -> Callable[[Kernel], Kernel]:
        """Declare the gradient of one argument."""

        def declare(kernel: Kernel) -> Kernel:
            kernel.__name__ = f"{self.name}.gradient({argument})"
            reads = tuple(
                (self.names.index(name.removesuffix("_shape")), name.endswith("_shape"))
                for name in _inputs(kernel)[1:]
            )
            takes_out = "out" in inspect.signature(kernel).parameters
            self.gradients.append(Gradient(self.names.index(argument), kernel, reads, takes_out))
            return kernel

        return declare


def op(*, extras: tuple[str, ...] = (), may_be_view: bool = False) -> Callable[[Kernel], Op]:
    """Declare an op. With `extras`, it returns those after its result, for its gradients' use."""
    return lambda forward: Op(
        forward.__name__, forward, (*_inputs(forward), "result", *extras), len(extras), may_be_view
    )


def _inputs(kernel: Kernel) -> list[str]:
    return [name for name in inspect.signature(kernel).parameters if name != "out"]
